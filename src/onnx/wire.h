/* From the bytes of a file to messages. */
#pragma once

#include "base/file.h"
#include "schema.pb-c.h"

/* protobuf-c has no limit on nesting, and copies every weight. This adds the one, and in place of the other leaves
 * each tensor's raw_offset and raw_size, which point into `bytes`. */
Status wire_unpack(Arena *arena, Bytes bytes, int nesting, const OnnxModel **model, Error *err);
