/* Unsigned keys that rise in the order of a sort. Generated: T and DESCENDS. */
#pragma once

template <int BYTES> struct KeyOf {
    using Type = u32;
};
template <> struct KeyOf<8> {
    using Type = u64;
};

using Key = KeyOf<SIZE<T>>::Type;
constexpr int KEY_BITS = 8 * sizeof(Key);
constexpr Key LAST_KEY = ~Key(0);

/* Both zeros have one key, and so have all NaNs. */
template <class Type> DEVICE Key key_of(Held<Type> value)
{
    constexpr Key SIGN = Key(1) << (KEY_BITS - 1);
    Key key;
    if constexpr (Type::IS_FLOAT) {
        const Key bits = SIZE<Type> == 8 ? F64::narrow(value) : F32::narrow(value);
        key = value != value ? LAST_KEY : value < 0 ? ~bits : bits | SIGN;
    } else {
        key = Type::IS_SIGNED ? Key(value) ^ SIGN : Key(value);
    }
    return DESCENDS ? ~key : key;
}

DEVICE Key load_key(const char *base, Index at)
{
    return key_of<T>(load<T>(base, at));
}
