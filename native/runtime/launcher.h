// Launches a plain AscendC kernel for bn3dlab.Kernel. The library tells Python the types of the kernel's parameters,
// and Python packs the arguments to match, so a mistake gets a sentence instead of a compiler's error.
// No name here is in capitals alone, since a knob may be a macro of that name.
#pragma once
#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "runtime/abi.h"

namespace bn3dlab::launcher {

// `kind` is numpy's letter, with B for bf16, s for a struct, v for void and ? for a field that does not exist.
using Tell = void (*)(char kind, int64_t bytes, bool is_pointer, int64_t count, int64_t offset, const void* content);

template <class Type>
constexpr char kind_of() {
    if constexpr (std::is_enum_v<Type>) {
        return kind_of<std::underlying_type_t<Type>>();
    } else if constexpr (std::is_same_v<Type, bool>) {
        return 'b';
    } else if constexpr (std::is_integral_v<Type>) {
        return std::is_signed_v<Type> && !std::is_same_v<Type, char> ? 'i' : 'u';
    } else if constexpr (std::is_same_v<Type, bfloat16_t>) {
        return 'B';
    } else if constexpr (std::is_same_v<Type, half> || std::is_floating_point_v<Type>) {
        return 'f';
    } else {
        return std::is_void_v<Type> ? 'v' : 's';
    }
}

template <class Type>
using Element = std::remove_cv_t<std::remove_all_extents_t<std::remove_pointer_t<std::remove_reference_t<Type>>>>;

template <class Type>
void tell_type(Tell tell, int64_t offset = 0, const void* content = nullptr) {
    constexpr int64_t bytes = sizeof(std::conditional_t<std::is_void_v<Element<Type>>, char, Element<Type>>);
    constexpr int64_t count = std::is_array_v<Type> ? int64_t{sizeof(Type)} / bytes : 0;
    tell(kind_of<Element<Type>>(), bytes, std::is_pointer_v<Type>, count, offset, content);
}

template <class... Parameter>
void tell_parameters(Tell tell, void (*)(Parameter...)) {
    (tell_type<Parameter>(tell), ...);
}

struct Nothing {};

// The type of a kernel's parameter, for decltype.
template <int index>
Nothing parameter(void (*)()) {
    return {};
}

template <int index, class First, class... Rest>
auto parameter(void (*)(First, Rest...)) {
    if constexpr (index == 0) {
        return std::decay_t<First>{};
    } else {
        return parameter<index - 1>(static_cast<void (*)(Rest...)>(nullptr));
    }
}

// A struct with its default content, and then the field that each of `fields` takes the address of.
template <class Struct, class... Field>
void tell_struct(Tell tell, Field... fields) {
    static std::conditional_t<std::is_void_v<Struct>, char, Struct> object{};
    tell_type<decltype(object)>(tell, 0, &object);
    [[maybe_unused]] const auto tell_field = [&](auto field) {
        if constexpr (std::is_invocable_v<decltype(field), decltype((object))>) {
            const auto address = field(object);
            tell_type<std::remove_pointer_t<decltype(address)>>(
                tell, reinterpret_cast<const char*>(address) - reinterpret_cast<const char*>(&object));
        } else {
            tell('?', 0, false, 0, 0, nullptr);
        }
    };
    (tell_field(fields), ...);
}

#define BN3DLAB_FIELD(path) [](auto& object) -> decltype(&object.path) { return &object.path; }

// Values come as their own bytes. A pointer comes as an index into `tensors`, or -1 for null, and an offset.
class Reader {
public:
    Reader(const void* bytes, void* const* tensors) : next_(static_cast<const char*>(bytes)), tensors_(tensors) {}

    template <class Type>
    Type take() {
        if constexpr (std::is_pointer_v<Type>) {
            const int64_t index = take<int64_t>(), offset = take<int64_t>();
            return index < 0 ? nullptr : (Type)(static_cast<char*>(tensors_[index]) + offset);
        } else {
            Type value;
            memcpy(static_cast<void*>(&value), next_, sizeof value);
            next_ += sizeof value;
            return value;
        }
    }

    template <class Launch, class... Parameter>
    void pass_to(Launch launch, void (*)(Parameter...)) {
        InOrder{launch, take<std::decay_t<Parameter>>()...};
    }

private:
    // Only braces evaluate their arguments from left to right.
    struct InOrder {
        template <class Launch, class... Argument>
        InOrder(Launch launch, Argument... arguments) {
            launch(arguments...);
        }
    };

    const char* next_;
    void* const* tensors_;
};

}  // namespace bn3dlab::launcher
