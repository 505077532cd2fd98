/* vsnprintf, several times as fast for what kernels are written with: %s, %d, %c and PRId64. Each new shape of a class
 * has some kernels written again, and that would otherwise take most of its time. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Gives the length of the text. Unless that is less than `size`, the room holds nothing of use. */
size_t format_into(char *room, size_t size, const char *format, va_list arguments);

/* Mixes the format's address and its arguments into `digest`, and writes nothing. So the format must be a literal.
 * False, with `digest` as it was, if it has a conversion of any other kind. */
bool format_digest(uint64_t *digest, const char *format, va_list arguments);
