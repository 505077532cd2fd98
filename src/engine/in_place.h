/* Lowerings see state as ordinary tensors. This makes a segment read it where it lies, and write only what is new. */
#pragma once

#include "engine/state_layout.h"
#include "ops/lower.h"

/* Replaces the segment's program, and mends its results. Like any builder, it may raise. */
void update_state_in_place(Arena *arena, const StateLayouts *layouts, const SegmentStart *start, Segment *segment);
