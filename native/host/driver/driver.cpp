// The program that a project's op_host code is linked into. It reads one request, answers with one JSON object, and
// ends, so that nothing the project keeps in a static reaches the next case.
#include <execinfo.h>
#include <sys/resource.h>
#include <csignal>

#include "cann/core.h"
#include "cann/template_argument.h"

#include "json.h"
#include "basics.h"
#include "declarations.h"

extern "C" char __executable_start;

namespace bn3dlab::host {
namespace {

constexpr int kTraceFrames = 24;
int answer_file = STDOUT_FILENO;

template <class T>
T next() {
    T value{};
    std::cin >> value;
    return value;
}

// A word of "x" and hexadecimal digits. The copy ends in zeros, so that a bool or a string can be read as a wider type.
const char* next_bytes() {
    const std::string word = next<std::string>();
    char* bytes = new char[word.size() / 2 + 8]();
    const auto digit = [&](size_t at) { return word[at] <= '9' ? word[at] - '0' : word[at] - 'a' + 10; };
    for (size_t index = 0; index < word.size() / 2; ++index)
        bytes[index] = digit(2 * index + 1) * 16 + digit(2 * index + 2);
    return bytes;
}

void read_shape(gert::Shape& shape) {
    for (size_t rank = next<size_t>(); rank; --rank) shape.AppendDim(next<int64_t>());
}

gert::Tensors read_tensors() {
    const size_t parameters = next<size_t>(), count = next<size_t>();
    gert::Tensors all{new gert::Tensor[count], new gert::AnchorInstanceInfo[parameters], count, parameters};
    for (size_t index = 0, start = 0; index < parameters; start += all.parameters[index++].count_) {
        all.parameters[index] = {start, next<size_t>()};
    }
    for (gert::Tensor* tensor = all.tensors; tensor != all.tensors + count; ++tensor) {
        tensor->desc_.dtype_ = ge::TypeUtils::SerialStringToDataType(next_bytes());
        tensor->desc_.format_.storage_ = ge::TypeUtils::SerialStringToFormat(next_bytes());
        tensor->desc_.format_.origin_ = ge::TypeUtils::SerialStringToFormat(next_bytes());
        read_shape(tensor->shape_.MutableStorageShape());
        read_shape(tensor->shape_.MutableOriginShape());
        if (next<bool>()) tensor->data_ = next_bytes();
    }
    return all;
}

const void* read_attribute() {
    const int depth = next<int>();
    if (depth == 0) return next_bytes();
    if (depth == 1) return new gert::ContinuousVector{next<size_t>(), next_bytes()};
    const size_t count = next<size_t>();
    auto* rows = new gert::ContinuousVector[count];
    for (size_t row = 0; row < count; ++row) rows[row] = {next<size_t>(), next_bytes()};
    return new gert::ContinuousVectorVector{count, rows};
}

gert::ComputeNodeInfo* read_node(const char* op_type) {
    for (size_t count = next<size_t>(); count; --count) {
        const std::string key = next<std::string>();
        facts()[key] = next<std::string>();
    }
    auto* node = new gert::ComputeNodeInfo{op_type, read_tensors(), read_tensors(), {}};
    for (size_t count = next<size_t>(); count; --count) node->attrs_.values_.push_back(read_attribute());
    for (const void* value : gert::OpImplRegisterV2::Of(op_type).private_attrs_) node->attrs_.values_.push_back(value);
    return node;
}

Object describe(const char* op_type) {
    const auto& functions = gert::OpImplRegisterV2::Of(op_type);
    std::vector<Json> structs;
    for (const auto& [file, layout] : declared().structs)
        structs.push_back({Object{{"file", json(file)}, {"layout", layout()}}.text()});
    return {{"definition", declared().records[op_type].json()},
            {"by_value", json(functions.by_value_)},
            {"structs", json(structs)},
            {"struct_uses", declared().struct_uses.text()},
            {"templates", json(declared().template_texts)},
            {"selections", declared().selections.text()}};
}

Object tile(gert::ComputeNodeInfo* node) {
    const auto& functions = gert::OpImplRegisterV2::Of(node->type_);
    if (!functions.tiling_) return {{"unregistered", "true"}};
    static gert::TilingContext context;
    context.node_ = node;
    if (functions.parse_) {
        gert::TilingParseContext parsing{{node}, functions.new_compile_info_()};
        if (functions.parse_(&parsing) != ge::GRAPH_SUCCESS) return {{"refused", "true"}};
        context.compile_info_ = parsing.compile_info_;
    }
    if (functions.tiling_(&context) != ge::GRAPH_SUCCESS) return {{"refused", "true"}};
    if (context.data_.size_ > context.data_.GetCapacity()) throw std::length_error("SetDataSize exceeds the capacity");
    return {
        {"key", json(context.key_)},
        {"blocks", json(context.blocks_)},
        {"data", hex(context.data_.bytes_, context.data_.size_)},
        {"workspaces", json(std::vector<size_t>(context.workspaces_, context.workspaces_ + context.workspace_count_))},
        {"local_memory", json(context.local_memory_)},
        {"schedule_mode", json(context.schedule_mode_)},
        {"template", json(declared().template_of_key.emplace(context.key_, -1).first->second)},
        {"estimates", json(estimates())}};
}

Object infer(gert::ComputeNodeInfo* node) {
    const auto& functions = gert::OpImplRegisterV2::Of(node->type_);
    if (!functions.infer_shape_) return {{"unregistered", "true"}};
    gert::InferDataTypeContext types{{node}};
    gert::InferShapeContext shapes{{node}};
    if (functions.infer_dtype_ && functions.infer_dtype_(&types) != ge::GRAPH_SUCCESS) return {{"refused", "true"}};
    if (functions.infer_shape_(&shapes) != ge::GRAPH_SUCCESS) return {{"refused", "true"}};
    std::vector<Json> outputs;
    for (size_t index = 0; index < node->outputs_.count; ++index) {
        const gert::Tensor& tensor = node->outputs_.tensors[index];
        outputs.push_back(
            {Object{{"dtype", json(tensor.GetDataType())}, {"shape", Ops::Base::ToString(tensor.GetOriginShape())}}
                 .text()});
    }
    return {{"outputs", json(outputs)}};
}

// The addresses let Python name the line.
[[noreturn]] void stop(int signal) {
    void* frames[kTraceFrames];
    dprintf(answer_file, "{\"signal\": %d, \"frames\": [0", signal);
    for (int index = 0, count = backtrace(frames, kTraceFrames); index < count; ++index) {
        dprintf(answer_file, ", %td", static_cast<char*>(frames[index]) - &__executable_start);
    }
    dprintf(answer_file, "]}");
    _exit(0);
}

// Before the project's own static initialisers. The limits hold even if Python is killed.
__attribute__((constructor(101))) void confine() {
    answer_file = dup(STDOUT_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    const rlimit memory{rlim_t{4} << 30, rlim_t{4} << 30}, printed{16 << 20, 16 << 20};
    setrlimit(RLIMIT_AS, &memory);
    setrlimit(RLIMIT_FSIZE, &printed);
    void* frame;
    backtrace(&frame, 1);          // loads the unwinder, which a signal handler must not
    static char spare[256 << 10];  // for endless recursion
    const stack_t stack{spare, 0, sizeof(spare)};
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_handler = stop;
    action.sa_flags = SA_ONSTACK | SA_RESETHAND;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, SIGALRM, SIGXFSZ})
        sigaction(number, &action, nullptr);
    const char* seconds = getenv("BN3DLAB_HOST_SECONDS");
    alarm(seconds ? atoi(seconds) : 10);
}

}  // namespace
}  // namespace bn3dlab::host

// The linker puts this in the place of each function that no source defines.
extern "C" void bn3dlab_undefined() { bn3dlab::host::stop(0); }

int main() {
    using namespace bn3dlab::host;
    const std::string request = next<std::string>();
    const char* op_type = next_bytes();
    for (const auto& [name, define] : declared().definitions) {
        if (name == op_type) define();
    }
    Object answer = request == "describe" ? describe(op_type) : (request == "tile" ? tile : infer)(read_node(op_type));
    answer.set("errors", json(errors()));
    dprintf(answer_file, "%s", answer.text().c_str());
    fflush(stdout);
    _exit(0);
}
