// Turns a Python call into a kernel's parameter struct. Tensors are read through their Python
// attributes, so that nothing here links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <utility>

#include "params.h"

namespace gatekern {

namespace py = pybind11;

// Python objects that every call needs. They are never freed: the interpreter may be gone by then.
struct Names {
  py::handle data_ptr = intern("data_ptr"), dtype = intern("dtype"), shape = intern("shape"),
             stride = intern("stride"), storage = intern("untyped_storage"),
             storage_offset = intern("storage_offset"), nbytes = intern("nbytes");
  py::handle dtypes[5] = {from_torch("float32"), from_torch("float16"), from_torch("bfloat16"),
                          from_torch("int32"), from_torch("int64")};  // in DType's order

  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }
  static py::handle from_torch(const char* name) {
    return py::object(py::module_::import("torch").attr(name)).release();
  }
};

inline const Names& names() {
  static const Names instance;
  return instance;
}

// One Python argument, which converts to the type of the field that it initialises.
class Argument {
 public:
  explicit Argument(py::handle value) : value_(value) {}

  operator float() const { return value_.cast<float>(); }
  operator bool() const { return value_.cast<bool>(); }
  operator int64_t() const { return value_.cast<int64_t>(); }
  operator Squeeze() const { return Squeeze(choice({"mean", "sum", "max"})); }
  operator Sharing() const { return Sharing(choice({"all", "each", "interaction"})); }
  operator Activation() const {
    return Activation(choice({"identity", "relu", "sigmoid", "tanh", "gelu", "silu"}));
  }

  operator Tensor() const {
    Tensor t{};
    if (value_.is_none()) return t;
    const py::object shape = value_.attr(names().shape);
    const Py_ssize_t rank = PyTuple_GET_SIZE(shape.ptr());
    t.rows = rank > 0 ? item(shape, 0) : 1;
    t.middle = rank > 1 ? item(shape, 1) : 1;
    t.inner = 1;
    for (Py_ssize_t i = 2; i < rank; ++i) t.inner *= item(shape, i);
    t.stride = t.rows > 1 ? item(call(names().stride), 0) : t.width();
    t.dtype = dtype();
    t.data = PyLong_AsVoidPtr(call(names().data_ptr).ptr());
    if (t.numel()) check_storage(t);
    return t;
  }

 private:
  static int64_t item(py::handle tuple, Py_ssize_t i) {
    return PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
  }

  static py::object call(py::handle object, py::handle method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  py::object call(py::handle method) const { return call(value_, method); }

  // A storage can be shrunk under its tensors, as FSDP does to free them.
  void check_storage(const Tensor& t) const {
    const int64_t end =
        PyLong_AsLongLong(call(names().storage_offset).ptr()) + (t.rows - 1) * t.stride + t.width();
    const int64_t bytes = PyLong_AsLongLong(call(call(names().storage), names().nbytes).ptr());
    if (!t.data || end > bytes / t.item_size())
      throw py::value_error("gatekern: a tensor's storage has been freed or shrunk");
  }

  DType dtype() const {
    const py::object dtype = value_.attr(names().dtype);
    for (int i = 0; i < 5; ++i) {
      if (dtype.is(names().dtypes[i])) return DType(i);
    }
    throw py::type_error("gatekern: no kernel reads " + std::string(py::str(dtype)));
  }

  int choice(std::initializer_list<const char*> options) const {
    int i = 0;
    for (const char* option : options) {
      if (PyUnicode_CompareWithASCIIString(value_.ptr(), option) == 0) return i;
      ++i;
    }
    throw py::value_error("gatekern: unknown option " + std::string(py::repr(value_)));
  }

  py::handle value_;
};

template <class Params, size_t... I>
Params unpack(const py::tuple& arguments, std::index_sequence<I...>) {
  return {Argument(PyTuple_GET_ITEM(arguments.ptr(), I))...};
}

template <class Params>
Params unpack(const py::tuple& arguments) {
  if (arguments.size() != Params::kArguments) {
    throw py::type_error("gatekern: the native module does not match the Python code; reinstall");
  }
  return unpack<Params>(arguments, std::make_index_sequence<Params::kArguments>());
}

}  // namespace gatekern
