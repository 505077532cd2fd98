/* Element types, and the conversions between them. */
#pragma once

#include <stddef.h>

#include "kiln/types.h"

typedef kiln_dtype DType;

/* False for ONNX's other type numbers: strings, complex numbers and the rarer small floats. */
bool dtype_is_supported(int onnx_type);
/* "fp32", "fp16", "bf16", "fp8" (E4M3), "int8", "bool" and so on. Names unsupported ONNX types too. */
const char *dtype_name(int onnx_type);
/* The inverse. KILN_NO_TYPE for null, and for any other name. */
DType type_named(const char *name);
int dtype_size(DType type);
bool dtype_is_float(DType type);
/* In memory they take a byte each, and in a file half of one. */
bool dtype_has_four_bits(DType type);
/* Floats and signed integers. */
bool dtype_is_signed(DType type);
/* The finite range. */
double dtype_lowest(DType type);
double dtype_highest(DType type);

/* Converts as ONNX's Cast does. Floats round to nearest even; they go to integers by truncating and clamping, NaN to
 * zero; integers wrap. With `saturate`, floats clamp to an 8-bit float's range instead of overflowing. */
void dtype_convert(void *to, DType to_type, const void *from, DType from_type, size_t count, bool saturate);

/* FP4 (E2M1) is no type of its own: it is held in E4M3, which has all its values. These convert the codes. */
uint8_t fp4_to_e4m3(uint8_t nibble);
uint8_t e4m3_to_fp4(uint8_t byte);
