// Writes the driver's answers.
#pragma once

namespace bn3dlab::host {

struct Json {
    std::string text;
};

inline std::string json(const Json& written) { return written.text; }

inline std::string json(const std::string& text) {
    std::string quoted = "\"";
    for (char letter : text) {
        if (letter == '"' || letter == '\\') quoted += '\\';
        quoted += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    }
    return quoted + '"';
}

// As a string, since JSON has no infinity.
inline std::string json(float value) {
    char text[32];
    snprintf(text, sizeof(text), "\"%.9g\"", value);
    return text;
}

inline std::string json(ge::DataType type) { return json(ge::TypeUtils::DataTypeToSerialString(type)); }
inline std::string json(ge::Format format) { return json(ge::TypeUtils::FormatToSerialString(format)); }

template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
std::string json(Integer value) {
    return std::to_string(value);
}

template <class Item>
std::string json(const std::vector<Item>& items) {
    std::string text;
    for (const Item& item : items) text += (text.empty() ? "" : ", ") + json(item);
    return "[" + text + "]";
}

inline std::string hex(const uint8_t* bytes, size_t count) {
    std::string text = "\"";
    for (size_t index = 0; index < count; ++index) {
        text += "0123456789abcdef"[bytes[index] >> 4];
        text += "0123456789abcdef"[bytes[index] & 15];
    }
    return text + '"';
}

// The values are JSON already. Of two with one key, Python keeps the later.
class Object {
public:
    Object(std::initializer_list<std::pair<const char*, std::string>> members = {}) {
        for (const auto& [key, value] : members) set(key, value);
    }
    void set(const std::string& key, const std::string& value) {
        members_ += (members_.empty() ? "" : ", ") + json(key) + ": " + value;
    }
    std::string text() const { return "{" + members_ + "}"; }

private:
    std::string members_;
};

}  // namespace bn3dlab::host
