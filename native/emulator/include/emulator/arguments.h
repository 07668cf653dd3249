// Integer arguments that remember what the kernel gave, so that one which the chip would cut short is found.
#pragma once
#include "language.h"

namespace AscendC::detail {

// Any integer, before it is narrowed.
struct Given {
    template <class N, class = decltype(static_cast<int64_t>(std::declval<N>())),
              std::enable_if_t<std::is_convertible_v<N, double>, int> = 0>
    constexpr Given(const N& number) : value(static_cast<int64_t>(number)) {}
    int64_t value;
};

// A constructor's parameter, which the vendor declares as a T. It is one while narrowing in braces is looked for.
template <class T>
#ifdef BN3DLAB_VENDOR_TYPES
using As = T;
#else
using As = Given;
#endif

// A member of a parameter struct, which reads as the vendor's narrow integer.
template <class T>
class Field {
public:
    Field() = default;
    constexpr explicit Field(Given number) : given_(number.value) {}
    template <class N, std::enable_if_t<std::is_convertible_v<N, double>, int> = 0>
    constexpr Field& operator=(const N& number) {
        given_ = static_cast<int64_t>(number);
        return *this;
    }
    constexpr operator T() const { return static_cast<T>(given_); }
    constexpr Field& operator+=(Given other) { return *this = T(given_) + other.value; }
    constexpr Field& operator-=(Given other) { return *this = T(given_) - other.value; }
    constexpr Field& operator*=(Given other) { return *this = T(given_) * other.value; }
    constexpr Field& operator/=(Given other) { return *this = T(given_) / other.value; }
    constexpr Field& operator%=(Given other) { return *this = T(given_) % other.value; }
    constexpr Field& operator&=(Given other) { return *this = T(given_) & other.value; }
    constexpr Field& operator|=(Given other) { return *this = T(given_) | other.value; }
    constexpr Field& operator^=(Given other) { return *this = T(given_) ^ other.value; }
    constexpr Field& operator<<=(Given other) { return *this = int64_t{T(given_)} << other.value; }
    constexpr Field& operator>>=(Given other) { return *this = T(given_) >> other.value; }
    constexpr Field& operator++() { return *this += 1; }
    constexpr Field& operator--() { return *this -= 1; }
    constexpr T operator++(int) { return T((*this += 1).given_ - 1); }
    constexpr T operator--(int) { return T((*this -= 1).given_ + 1); }

    // What the chip gets. A value that does not fit is a finding, if the call uses it.
    int64_t get(const char* name, emu::Call call, bool used = true) const {
        if (used && T(given_) != given_) emu::within(name, given_, 0, int64_t(T(-1)), call);
        return T(given_);
    }

private:
    int64_t given_;
};

}  // namespace AscendC::detail

// The value of a Field, under its own name.
#define BN3DLAB_PARAM(params, name, used) params.name.get(#name, call, used)
