/* Making the class of one box, by planning the model at its corners and at a few shapes inside. */
#pragma once

#include "engine/classes/class.h"

typedef struct Learner {
    const Subject *subject;
    const Selector *selector;
    int64_t most_workspace; /* zero for no limit */
    Tensor *registers;
    int64_t work; /* so far, in primitives lowered */
} Learner;

typedef enum Lesson {
    LESSON_CLASS,
    LESSON_CUT,          /* the box holds plans of two forms, which meet along one direction */
    LESSON_ASSUME_LARGE, /* or along a slanting border, where a product of extents passes some limit */
    LESSON_COARSEN,      /* neighbours along one direction differ, as under a strided convolution */
    LESSON_NOTHING,
} Lesson;

typedef struct Outcome {
    Lesson lesson;
    const char *reason; /* for anything but a class */
    int direction;
    int64_t amount; /* how many points lie before the cut; or by what to multiply the stride */
    ShapeClass *learned;
} Outcome;

/* Destroy the arena unless the outcome is a class. */
Outcome learn_class(Arena *arena, Learner *learner, const Box *box, bool assumes_large);
