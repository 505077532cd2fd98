/* vsnprintf, several times as fast for what kernels are written with: %s, %d, %c and PRId64. Each new shape of a class
 * has some kernels written again, and that would otherwise take most of its time. */
#pragma once

#include <stdarg.h>
#include <stddef.h>

/* Gives the length of the text. Unless that is less than `size`, the room holds nothing of use. */
size_t format_into(char *room, size_t size, const char *format, va_list arguments);
