// A whole call of a cpu kernel as one built-in function of Python's: it checks the tensors, looks their plan up,
// tests for overlap and launches.
#include <string.h>

#include "operands.h"
#include "runtime/abi.h"

namespace bn3dlab {
namespace {

Libraries libraries;
PyObject* none;

// The fields of NativePlan in bn3dlab/backends/native.py.
enum { kFunctions, kTiling, kScalars, kAllocate, kNoMemory };

struct Functions {
    bool (*run)(CpuEntry, const void* tiling, void* const* tensors, const double* scalars, const void* team);
    CpuEntry entry;
};

PyObject* leave_to_python() {
    PyErr_Clear();
    return new_reference(none);
}

bool launch(PyObject* plan, const Operands& operands, PyObject* team) {
    const auto bytes = [&](int field) { return PyBytes_AsString(PyTuple_GetItem(plan, field)); };
    Functions functions;
    memcpy(&functions, bytes(kFunctions), sizeof functions);
    const void* tiling = bytes(kTiling);
    const double* scalars = reinterpret_cast<const double*>(bytes(kScalars));
    const void* borrowed = team == none ? nullptr : PyBytes_AsString(team);

    PyThreadState* state = PyEval_SaveThread();
    const bool done = functions.run(functions.entry, tiling, operands.addresses(), scalars, borrowed);
    PyEval_RestoreThread(state);
    if (!done) PyErr_SetObject(PyExc_MemoryError, PyTuple_GetItem(plan, kNoMemory));
    return done;
}

// call(plans, request, inputs, outputs or None, team or None[, plan]) gives the outputs, or None with nothing written.
// With `plan`, Python vouches for it, for this request and all tensors like these.
PyObject* call(PyObject*, PyObject* const* arguments, ssize_t count) {
    PyObject *plans = arguments[0], *request = arguments[1], *inputs = arguments[2], *out = arguments[3];
    Operands operands(libraries);
    if (!operands.add(inputs, false) || (out != none && !operands.add(out, true))) return leave_to_python();

    const Owned key(operands.key(request));
    if (!key || (count > 5 && PyObject_SetItem(plans, key, arguments[5]))) return leave_to_python();
    const Owned plan(PyObject_GetItem(plans, key));
    if (!plan) return leave_to_python();

    const Owned outputs(out == none ? call_with(PyTuple_GetItem(plan, kAllocate), inputs) : new_reference(out));
    if (!outputs) return nullptr;
    if ((out == none && !operands.add(outputs, true)) || !operands.are_apart()) return leave_to_python();
    if (!launch(plan, operands, arguments[4]) || (out != none && !operands.mark_written())) return nullptr;
    return new_reference(outputs);
}

PyMethodDef definition{"call", call, METH_FASTCALL, nullptr};

}  // namespace

// These two keep their arguments for good.

BN3DLAB_EXPORT PyObject* bn3dlab_make_call(PyObject* none_object, PyObject* ndarray) {
    none = new_reference(none_object);
    libraries.ndarray = new_reference(ndarray);
    libraries.dtype_name = PyUnicode_InternFromString("dtype");
    libraries.requires_grad_name = PyUnicode_InternFromString("requires_grad");
    return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

BN3DLAB_EXPORT void bn3dlab_meet_torch(PyObject* tensor, PyObject* parameter, PyObject* is_neg, PyObject* to_dlpack,
                                       PyObject* increment_version, PyObject* exchange) {
    libraries.is_neg = new_reference(is_neg);
    libraries.to_dlpack = new_reference(to_dlpack);
    libraries.increment_version = new_reference(increment_version);
    const auto* offered = static_cast<const DLPackExchange*>(PyCapsule_GetPointer(exchange, "dlpack_exchange_api"));
    PyErr_Clear();
    libraries.exchange = offered && offered->major == 1 && offered->view ? offered : nullptr;
    libraries.tensor = new_reference(tensor);
    libraries.parameter = new_reference(parameter);
}

}  // namespace bn3dlab
