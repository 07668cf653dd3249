// What a kernel has in place of the C++ library: the compiler's built-in functions, and AscendC::Std.
#pragma once
#include <cstdint>
#include <tuple>

#include "language.h"

// The compiler has these built in. As templates, they give way to those of <cmath>, <algorithm> or the kernel.
template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0, class... None>
inline T sqrt(const T& value, None...) {
    return static_cast<T>(__builtin_sqrt(static_cast<double>(value)));
}
template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0, class... None>
inline T abs(const T& value, None...) {
    if constexpr (std::is_floating_point_v<T>) return static_cast<T>(__builtin_fabs(value));
    return value < 0 ? -value : value;
}
template <class A, class B, class Both = std::common_type_t<A, B>>
constexpr Both min(const A& a, const B& b) {
    return Both(b) < Both(a) ? Both(b) : Both(a);
}
template <class A, class B, class Both = std::common_type_t<A, B>>
constexpr Both max(const A& a, const B& b) {
    return Both(a) < Both(b) ? Both(b) : Both(a);
}

namespace AscendC::Std {

using ::abs, ::max, ::min, ::sqrt;
using std::add_const, std::add_const_t, std::add_cv, std::add_cv_t, std::add_lvalue_reference,
    std::add_lvalue_reference_t, std::add_pointer, std::add_pointer_t, std::add_rvalue_reference,
    std::add_rvalue_reference_t, std::bool_constant, std::conditional, std::conditional_t, std::decay, std::decay_t,
    std::declval, std::enable_if, std::enable_if_t, std::false_type, std::forward, std::forward_as_tuple, std::get,
    std::ignore, std::index_sequence, std::index_sequence_for, std::integer_sequence, std::integral_constant,
    std::is_array, std::is_array_v, std::is_base_of, std::is_base_of_v, std::is_class, std::is_class_v, std::is_const,
    std::is_const_v, std::is_convertible, std::is_convertible_v, std::is_integral, std::is_integral_v, std::is_pointer,
    std::is_pointer_v, std::is_reference, std::is_reference_v, std::is_same, std::is_same_v, std::is_void,
    std::is_void_v, std::make_index_sequence, std::make_integer_sequence, std::make_tuple, std::move, std::remove_const,
    std::remove_const_t, std::remove_cv, std::remove_cv_t, std::remove_pointer, std::remove_pointer_t,
    std::remove_reference, std::remove_reference_t, std::tie, std::true_type, std::tuple, std::tuple_element,
    std::tuple_size, std::tuple_size_v;

template <class A, class B>
using IsSame = is_same<A, B>;
template <class T>
using remove_cvref_t = remove_cv_t<remove_reference_t<T>>;

template <class T, class... Listed>
inline constexpr bool is_one_of_v = (is_same_v<T, Listed> || ...);
template <class T, class... Listed>
using is_one_of = bool_constant<is_one_of_v<T, Listed...>>;

// The vendor counts half, and not bfloat16_t.
template <class T>
using is_floating_point = is_one_of<remove_cv_t<T>, half, float, double, long double>;
template <class T>
inline constexpr bool is_floating_point_v = is_floating_point<T>::value;

template <class A, class B>
constexpr auto ceil_division(const A& a, const B& b) {
    return (a + b - 1) / b;
}
template <class A, class B>
constexpr auto ceil_align(const A& a, const B& b) {
    return ceil_division(a, b) * b;
}

}  // namespace AscendC::Std
