// A whole call of a cpu kernel as one built-in function of Python's: it checks the tensors, looks their plan up,
// tests for overlap and launches.
#include <string.h>

#include "operands.h"
#include "runtime/abi.h"

namespace bn3dlab {
namespace {

Libraries libraries;
PyObject* none;
PyObject* unusable;  // the kinds of error that only say that Python must make the call

// A plan is a tuple: the function that allocates outputs, then the steps. A step is a tuple of these.
enum { kFunctions, kTiling, kScalars, kPlaces, kNoMemory };

struct Functions {
    bool (*run)(CpuEntry, const void* tiling, void* const* tensors, const double* scalars, const void* team);
    CpuEntry entry;
};

// Under a torch function mode, reading a tensor runs Python code, so the error may also be a signal's, such as Ctrl-C.
PyObject* leave_to_python() {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(unusable)) return nullptr;
    PyErr_Clear();
    return new_reference(none);
}

bool launch(PyObject* step, const Operands& operands, PyObject* team) {
    const auto bytes = [&](int field) { return PyBytes_AsString(PyTuple_GetItem(step, field)); };
    Functions functions;
    memcpy(&functions, bytes(kFunctions), sizeof functions);
    const void* tiling = bytes(kTiling);
    const double* scalars = reinterpret_cast<const double*>(bytes(kScalars));
    const void* borrowed = team == none ? nullptr : PyBytes_AsString(team);
    const char* places = bytes(kPlaces);
    void* addresses[Operands::kMost];
    for (ssize_t n = PyBytes_Size(PyTuple_GetItem(step, kPlaces)); n--;) addresses[n] = operands.address(places[n]);

    PyThreadState* state = PyEval_SaveThread();
    const bool done = functions.run(functions.entry, tiling, addresses, scalars, borrowed);
    PyEval_RestoreThread(state);
    if (!done) PyErr_SetObject(PyExc_MemoryError, PyTuple_GetItem(step, kNoMemory));
    return done;
}

// call(plans, request, inputs, outputs or None, team or None[, plan]) gives the outputs, or None with nothing written.
// With `plan`, Python vouches for it, for this request and all tensors like these.
template <bool AnyStrides>
PyObject* call(PyObject*, PyObject* const* arguments, ssize_t count) {
    PyObject *plans = arguments[0], *request = arguments[1], *inputs = arguments[2], *out = arguments[3];
    Operands operands(libraries, AnyStrides);
    if (!operands.add(inputs, false) || (out != none && !operands.add(out, true))) return leave_to_python();

    const Owned key(operands.key(request));
    if (!key || (count > 5 && PyObject_SetItem(plans, key, arguments[5]))) return leave_to_python();
    const Owned plan(PyObject_GetItem(plans, key));
    if (!plan) return leave_to_python();

    const Owned outputs(out == none ? call_with(PyTuple_GetItem(plan, 0), inputs) : new_reference(out));
    if (!outputs) return nullptr;
    if ((out == none && !operands.add(outputs, true)) || !operands.are_apart()) return leave_to_python();
    if (out == none || AnyStrides) operands.ask_for_huge_pages();  // a layer allocates its large outputs too
    for (ssize_t step = 1; step < PyTuple_Size(plan); ++step)
        if (!launch(PyTuple_GetItem(plan, step), operands, arguments[4])) return nullptr;
    if (out != none && !operands.mark_written()) return nullptr;
    return new_reference(outputs);
}

PyMethodDef definitions[]{{"call", call<false>, METH_FASTCALL, nullptr}, {"call", call<true>, METH_FASTCALL, nullptr}};

}  // namespace

BN3DLAB_EXPORT PyObject* bn3dlab_function(int any_strides) {
    return PyCFunction_NewEx(&definitions[any_strides], nullptr, nullptr);
}

// These two keep their arguments for good.

BN3DLAB_EXPORT void bn3dlab_start(PyObject* none_object, PyObject* ndarray, PyObject* errors) {
    none = new_reference(none_object);
    unusable = new_reference(errors);
    libraries.ndarray = new_reference(ndarray);
    libraries.dtype_name = PyUnicode_InternFromString("dtype");
    libraries.requires_grad_name = PyUnicode_InternFromString("requires_grad");
}

BN3DLAB_EXPORT void bn3dlab_meet_torch(PyObject* tensor, PyObject* parameter, PyObject* is_neg,
                                       PyObject* storage_offset, PyObject* to_dlpack, PyObject* increment_version,
                                       PyObject* exchange) {
    // Should torch make either another kind of function, its tensors are left to Python.
    if (PyCFunction_GetFlags(is_neg) != METH_NOARGS || PyCFunction_GetFlags(storage_offset) != METH_NOARGS)
        return PyErr_Clear();
    libraries.is_neg = PyCFunction_GetFunction(is_neg);
    libraries.storage_offset = PyCFunction_GetFunction(storage_offset);
    libraries.to_dlpack = new_reference(to_dlpack);
    libraries.increment_version = new_reference(increment_version);
    const auto* offered = static_cast<const DLPackExchange*>(PyCapsule_GetPointer(exchange, "dlpack_exchange_api"));
    PyErr_Clear();
    libraries.exchange = offered && offered->major == 1 && offered->view ? offered : nullptr;
    libraries.tensor = new_reference(tensor);
    libraries.parameter = new_reference(parameter);
}

}  // namespace bn3dlab
