/* The shapes of a declared range. Not every mix of extents is one: a mask is as long as its text, or as the text and
 * the cache together. So a range is spanned by a few directions, each of which moves some extents together. */
#pragma once

#include "engine/engine.h"

enum { MOST_DIRECTIONS = 6 };

typedef struct Direction {
    uint32_t variables; /* that it moves */
    int64_t unit;       /* of a step */
    int64_t steps;      /* from the least extent to the greatest */
    int64_t greatest;   /* extent */
} Direction;

typedef struct RangeSpace {
    const ShapeRange *range;
    int input_count;
    int (*variable_of)[MAX_RANK]; /* by input and axis; -1 for a fixed extent */
    Direction directions[MOST_DIRECTIONS];
    int direction_count;
} RangeSpace;

bool range_varies(const ShapeRange *range, int input_count);

/* Some models accept an input that is longer than the others need, such as a mask. Callers seldom give one. */
typedef enum Slack { WITHOUT_SLACK, WITH_SLACK } Slack;

/* Finds the directions by trying which of them the model accepts. */
RangeSpace range_space(Arena *arena, Engine *engine, const ShapeRange *range, Slack slack);

/* Fills in one shape for each input, given the steps taken in each direction. False if that leaves the range. */
bool range_shapes_at(const RangeSpace *space, const int64_t *steps, Shape *shapes);
/* The other way. False if no steps lead to those shapes. The steps may leave the range. */
bool range_steps_to(const RangeSpace *space, const Shape *shapes, int64_t *steps);
