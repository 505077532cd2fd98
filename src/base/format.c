#include "base/format.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { MOST_DIGITS = 20 };

/* Writes backwards from `end`, and gives the start. */
static const char *spell(int64_t number, char *end)
{
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do
        *--end = (char)('0' + rest % 10);
    while (rest /= 10);
    if (number < 0)
        *--end = '-';
    return end;
}

/* False at the first conversion of any other kind. The text is written only if all of it fits. */
static bool format_simply(char *room, size_t size, const char *format, va_list arguments, size_t *length)
{
    static const char wide[] = "%" PRId64;
    char digits[MOST_DIGITS + 1] = "";
    size_t used = 0;
    while (*format) {
        if (*format != '%') {
            const size_t count = strchrnul(format, '%') - format;
            if (used + count < size)
                memcpy(room + used, format, count);
            used += count;
            format += count;
            continue;
        }
        const char *piece;
        if (format[1] == 's' || format[1] == 'd') {
            piece = format[1] == 's' ? va_arg(arguments, const char *)
                                     : spell(va_arg(arguments, int), digits + MOST_DIGITS);
            format += 2;
        } else if (format[1] == 'c') {
            digits[MOST_DIGITS - 1] = (char)va_arg(arguments, int);
            piece = digits[MOST_DIGITS - 1] ? digits + MOST_DIGITS - 1 : NULL;
            format += 2;
        } else if (format[1] == '%') {
            piece = "%";
            format += 2;
        } else if (!strncmp(format, wide, strlen(wide))) {
            piece = spell(va_arg(arguments, int64_t), digits + MOST_DIGITS);
            format += strlen(wide);
        } else {
            return false;
        }
        if (!piece)
            return false;
        const size_t count = strlen(piece);
        if (used + count < size)
            memcpy(room + used, piece, count);
        used += count;
    }
    if (used < size)
        room[used] = '\0';
    *length = used;
    return true;
}

size_t format_into(char *room, size_t size, const char *format, va_list arguments)
{
    va_list first_try;
    va_copy(first_try, arguments);
    size_t length;
    const bool is_simple = format_simply(room, size, format, first_try, &length);
    va_end(first_try);
    return is_simple ? length : (size_t)vsnprintf(room, size, format, arguments);
}

/* ---- Digests ---- */

/* Both halves of a wide product, so that every bit of the number reaches every bit of the result. */
static uint64_t mix(uint64_t digest, uint64_t number)
{
    __extension__ const unsigned __int128 product = (unsigned __int128)(digest ^ number) * 0x9e3779b97f4a7c15;
    return ((uint64_t)product ^ (uint64_t)(product >> 64)) + digest;
}

static uint64_t mix_string(uint64_t digest, const char *string)
{
    size_t left = strlen(string);
    digest = mix(digest, left);
    uint64_t word = 0;
    for (; left >= sizeof word; left -= sizeof word, string += sizeof word) {
        memcpy(&word, string, sizeof word);
        digest = mix(digest, word);
    }
    while (*string)
        word = word << 8 | (unsigned char)*string++;
    return mix(digest, word);
}

bool format_digest(uint64_t *digest, const char *format, va_list arguments)
{
    uint64_t mixed = mix(*digest, (uintptr_t)format);
    for (const char *at = strchr(format, '%'); at; at = strchr(at + 2, '%')) {
        if (at[1] == 's')
            mixed = mix_string(mixed, va_arg(arguments, const char *));
        else if (at[1] == 'd' || at[1] == 'c')
            mixed = mix(mixed, va_arg(arguments, int));
        else if (!strncmp(at + 1, PRId64, strlen(PRId64)))
            mixed = mix(mixed, va_arg(arguments, int64_t));
        else if (at[1] != '%')
            return false;
    }
    *digest = mixed;
    return true;
}
