// The bounded C library. As in the original, a copy that does not fit clears its destination and says so.
#pragma once

using errno_t = int;
#define EOK 0

inline errno_t memset_s(void* to, size_t room, int value, size_t count) {
    if (!to || !room) return EINVAL;
    memset(to, value, count < room ? count : room);
    return count > room ? ERANGE : EOK;
}

inline errno_t memmove_s(void* to, size_t room, const void* from, size_t count) {
    if (!to || !room) return EINVAL;
    if (!from || count > room) {
        memset(to, 0, room);
        return from ? ERANGE : EINVAL;
    }
    memmove(to, from, count);
    return EOK;
}

inline errno_t memcpy_s(void* to, size_t room, const void* from, size_t count) {
    return memmove_s(to, room, from, count);
}

inline errno_t strncpy_s(char* to, size_t room, const char* from, size_t count) {
    if (!to || !from) return EINVAL;
    const size_t length = strnlen(from, count);
    if (length >= room) return ERANGE;
    memmove(to, from, length);
    to[length] = 0;
    return EOK;
}

inline errno_t strcpy_s(char* to, size_t room, const char* from) { return strncpy_s(to, room, from, room); }

inline errno_t strcat_s(char* to, size_t room, const char* from) {
    const size_t used = strnlen(to, room);
    return strcpy_s(to + used, room - used, from);
}

inline int vsnprintf_s(char* to, size_t room, size_t count, const char* format, va_list values) {
    const size_t limit = count < room ? count + 1 : room;
    const int length = vsnprintf(to, limit, format, values);
    return length >= 0 && static_cast<size_t>(length) < limit ? length : -1;
}

template <class... Values>
int snprintf_s(char* to, size_t room, size_t count, const char* format, Values... values) {
    const size_t limit = count < room ? count + 1 : room;
    const int length = snprintf(to, limit, format, values...);
    return length >= 0 && static_cast<size_t>(length) < limit ? length : -1;
}

template <class... Values>
int sprintf_s(char* to, size_t room, const char* format, Values... values) {
    return snprintf_s(to, room, room, format, values...);
}
