// TilingParse reads the compile information as JSON. An AscendC operator's is empty, so this has only the empty value.
#pragma once

namespace nlohmann {

struct json {
    struct exception : std::runtime_error {
        using runtime_error::runtime_error;
    };
    template <class... Options>
    static json parse(const std::string& text, Options...) {
        if (text != "{}") throw exception("bn3dlab's nlohmann::json reads only the empty compile information");
        return {};
    }
    enum class value_t { null, object, array };
    value_t type() const { return value_t::null; }
    bool is_boolean() const { return false; }
    template <class Value>
    bool operator==(const Value&) const {
        return false;
    }
    bool empty() const { return true; }
    bool is_null() const { return true; }
    size_t size() const { return 0; }
    size_t count(const std::string&) const { return 0; }
    bool contains(const std::string&) const { return false; }
    struct iterator {
        const json& value() const { throw exception("the compile information is empty"); }
        const json& operator*() const { return value(); }
        const json* operator->() const { return &value(); }
        void operator++() {}
        bool operator==(iterator) const { return true; }
        bool operator!=(iterator) const { return false; }
    };
    iterator find(const std::string&) const { return {}; }
    iterator begin() const { return {}; }
    iterator end() const { return {}; }
    template <class Key>
    const json& operator[](const Key&) const {
        return *this;
    }
    const json& at(const std::string& key) const { throw exception("the compile information has no " + key); }
    template <class T>
    T get() const {
        throw exception("the compile information is empty");
    }
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
    operator T() const {
        return get<T>();
    }
};

}  // namespace nlohmann
