// The few functions of CPython's stable ABI that the call needs. Python.h comes in a package of its own on most
// systems, and bn3dlab asks for a compiler alone. Objects stay opaque, so one build serves every Python from 3.10.
#pragma once
#include <sys/types.h>

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
    const char* name;
    PyObject* (*function)(PyObject* self, PyObject* const* arguments, ssize_t count);
    int flags;
    const char* doc;
};
constexpr int METH_NOARGS = 0x4, METH_FASTCALL = 0x80;
using PyCFunction = PyObject* (*)(PyObject* self, PyObject* arguments);

struct Py_buffer {
    void* data;
    PyObject* owner;
    ssize_t bytes, item_bytes;
    int readonly, rank;
    char* format;
    ssize_t *shape, *strides, *suboffsets;
    void* internal;
};
constexpr int PyBUF_WRITABLE = 0x1, PyBUF_C_CONTIGUOUS = 0x38;

#pragma GCC visibility push(default)
extern "C" {
extern PyObject* PyExc_MemoryError;
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
void PyBuffer_Release(Py_buffer*);
char* PyBytes_AsString(PyObject*);
PyObject* PyBytes_FromStringAndSize(const char*, ssize_t);
ssize_t PyBytes_Size(PyObject*);
int PyCFunction_GetFlags(PyObject*);
PyCFunction PyCFunction_GetFunction(PyObject*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
void* PyCapsule_GetPointer(PyObject*, const char* name);
void PyErr_Clear();
int PyErr_ExceptionMatches(PyObject* kinds);
PyObject* PyErr_Occurred();
void PyErr_SetObject(PyObject* kind, PyObject* message);
void PyEval_RestoreThread(PyThreadState*);
PyThreadState* PyEval_SaveThread();
long long PyLong_AsLongLong(PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
PyObject* PyObject_GetAttr(PyObject*, PyObject* name);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int flags);
PyObject* PyObject_GetItem(PyObject*, PyObject* key);
int PyObject_IsTrue(PyObject*);
int PyObject_SetItem(PyObject*, PyObject* key, PyObject* value);
PyObject* PyObject_Type(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
PyObject* PyTuple_New(ssize_t);
int PyTuple_SetItem(PyObject*, ssize_t, PyObject* stolen);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
}
#pragma GCC visibility pop

namespace bn3dlab {

// A reference that ends with its scope. Null if the function that made it raised.
class Owned {
public:
    explicit Owned(PyObject* object) : object_(object) {}
    Owned(const Owned&) = delete;
    ~Owned() { Py_DecRef(object_); }

    operator PyObject*() const { return object_; }

private:
    PyObject* object_;
};

inline PyObject* new_reference(PyObject* object) {
    Py_IncRef(object);
    return object;
}

inline PyObject* call_with(PyObject* function, PyObject* argument) {
    return PyObject_CallFunctionObjArgs(function, argument, nullptr);
}

}  // namespace bn3dlab
