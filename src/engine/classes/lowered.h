/* A model, lowered at one point of a box of shapes. */
#pragma once

#include "engine/classes/likeness.h"
#include "engine/state_layout.h"
#include "ops/lower.h"

/* Some of the shapes of a range. A point's coordinates count from zero. */
typedef struct Box {
    int64_t first[MOST_DIRECTIONS], stride[MOST_DIRECTIONS]; /* in the range's steps */
    int64_t count[MOST_DIRECTIONS];                          /* 1 in a direction that the range lacks */
} Box;

/* How many points it has. */
double box_size(const Box *box);
/* Points are numbered from zero. */
Point box_point(const Box *box, int64_t number);
int64_t box_number(const Box *box, const Point *point);

/* What is the same for all the classes of an engine. */
typedef struct Subject {
    const Model *model;
    const Schedule *schedule;
    const StateLayouts *states;
    RangeSpace space;
} Subject;

/* One for each input. Null if the model's inputs cannot have them. */
const Shape *shapes_at(Arena *arena, const Subject *subject, const Box *box, const Point *point);

/* For `lower_at`, which fills in the inputs. */
Tensor *registers_create(Arena *arena, const Subject *subject);
/* False if the model refuses those shapes, or if data decides anything. `abridgement` may be null. */
bool lower_at(Arena *arena, const Subject *subject, const Shape *shapes, Tensor *registers,
              const Abridgement *abridgement, Segment *segment);

typedef struct Lowered {
    Point point;
    const Shape *shapes;
    const Program *as_lowered; /* before kiln's own rewrites, which are */
    Segment segment;           /* the state's updates in place, or later the passes */
    Images images;             /* of that program's primitives in the pattern, which is another of these */
} Lowered;

typedef struct Lowerings {
    Lowered *items;
    int count;
    const Lowered *pattern; /* the last */
} Lowerings;

/* False also if it is not like the pattern. With null for that, it is a pattern itself. */
bool lower_like(Arena *arena, const Subject *subject, const Box *box, const Point *point, Tensor *registers,
                const Lowered *pattern, Lowered *lowered);
