// Turns a Python record into a kernel's struct. Tensors are read through their Python attributes,
// so that nothing here links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "record.h"

namespace gatekern {

namespace py = pybind11;

// Python objects that every call needs. They are never freed: the interpreter may be gone by then.
struct Names {
  py::handle data_ptr = intern("data_ptr"), dtype = intern("dtype"), shape = intern("shape"),
             stride = intern("stride");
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

template <class T>
constexpr bool kIsRecord = std::is_class_v<T> && !std::is_same_v<T, Tensor>;

template <class Record, class F>
void for_fields(Record& record, F&& f) {
  std::apply([&](auto&... field) { (f(field), ...); }, record.fields());
}

// A record's fields as (name, type) pairs. The type of a record inside it is such a list too.
template <class T>
py::object describe(T value) {
  if constexpr (kIsRecord<T>) {
    const py::list fields = py::str(T::kFields).attr("split")(", ");
    py::list pairs;
    for_fields(value, [&](auto& field) {
      pairs.append(py::make_tuple(fields[pairs.size()], describe(field)));
    });
    return pairs;
  } else {
    return py::str(std::is_same_v<T, Tensor>     ? "Tensor"
                   : std::is_enum_v<T>           ? "str"
                   : std::is_same_v<T, bool>     ? "bool"
                   : std::is_floating_point_v<T> ? "float"
                                                 : "int");
  }
}

// With kPlanning, the record holds a plan's stand-ins, and supply() gives what they lack.
template <bool kPlanning>
class Reader {
 public:
  template <class T>
  static void read(py::handle value, T& to) {
    if constexpr (kIsRecord<T>) {
      if (!PyTuple_Check(value.ptr()) ||
          PyTuple_GET_SIZE(value.ptr()) != std::tuple_size_v<decltype(to.fields())>)
        throw py::type_error(std::string("gatekern: expected a record ") + T::kName);
      Py_ssize_t i = 0;
      for_fields(to, [&](auto& field) { read(PyTuple_GET_ITEM(value.ptr(), i++), field); });
    } else if constexpr (std::is_enum_v<T>) {
      to = T(choice(value, choices(T{})));
    } else if constexpr (!(kPlanning && std::is_floating_point_v<T>)) {
      to = value.cast<T>();
    }
  }

  static void read(py::handle value, Tensor& t) {
    if (value.is_none()) return;
    const py::object shape = value.attr(names().shape);
    const Py_ssize_t rank = PyTuple_GET_SIZE(shape.ptr());
    t.rows = rank > 0 ? item(shape, 0) : 1;
    t.middle = rank > 1 ? item(shape, 1) : 1;
    t.inner = 1;
    for (Py_ssize_t i = 2; i < rank; ++i) t.inner *= item(shape, i);
    t.stride = t.rows > 1 ? item(call(value, names().stride), 0) : t.width();
    t.dtype = dtype(value);
    t.data = kPlanning ? value.ptr() : PyLong_AsVoidPtr(call(value, names().data_ptr).ptr());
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

  static DType dtype(py::handle tensor) {
    const py::object dtype = tensor.attr(names().dtype);
    for (int i = 0; i < 5; ++i) {
      if (dtype.is(names().dtypes[i])) return DType(i);
    }
    throw py::type_error("gatekern: no kernel reads " + std::string(py::str(dtype)));
  }

  template <class Options>
  static int choice(py::handle value, const Options& options) {
    for (size_t i = 0; i < options.size() && PyUnicode_Check(value.ptr()); ++i) {
      if (PyUnicode_CompareWithASCIIString(value.ptr(), options[i]) == 0) return int(i);
    }
    throw py::value_error("gatekern: unknown option " + std::string(py::repr(value)));
  }
};

// Gives each present tensor its address and each float its value, in the order of the fields.
template <class T>
void supply(T& to, const py::args& values, size_t& next) {
  if constexpr (kIsRecord<T>) {
    for_fields(to, [&](auto& field) { supply(field, values, next); });
  } else if constexpr (std::is_same_v<T, Tensor>) {
    if (to.present()) to.data = reinterpret_cast<void*>(values[next++].cast<uintptr_t>());
  } else if constexpr (std::is_floating_point_v<T>) {
    to = values[next++].cast<T>();
  }
}

// Publishes `function` under the record's name, and the record's fields in `records`.
template <class Record, class Function>
void publish(py::module_& module, Function function) {
  if (!py::hasattr(module, "records")) module.attr("records") = py::dict();
  module.attr("records")[Record::kName] = describe(Record{});
  module.def(Record::kName, function);
}

}  // namespace gatekern
