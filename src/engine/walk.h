/* Going through a model segment by segment, and through its branches and loops. A context does this to run a model,
 * and an outline to see what would run; they differ in their Machine. */
#pragma once

#include "ops/lower.h"

typedef struct ModelWalk ModelWalk;

/* Each register is a tensor, which has data if its value is fixed, or else stands for something that the machine has.
 */
typedef struct Machine {
    /* Finds or makes the segment, and runs it. It must last until the next call. */
    Status (*run_segment)(ModelWalk *walk, const SegmentStart *start, const Segment **segment, Error *err);
    /* The value of a register that is not fixed, in `arena`. */
    Status (*read)(Arena *arena, ModelWalk *walk, int number, Tensor *value, Error *err);
    /* Hands the machine a value for a register. */
    Status (*write)(ModelWalk *walk, int number, const Tensor *value, Error *err);
    /* As if all at once. */
    void (*move)(ModelWalk *walk, const int *to, const int *from, int count);
    bool guesses; /* so both branches are walked, and a loop turns twice */
} Machine;

struct ModelWalk {
    const Machine *machine;
    const Model *model;
    const Schedule *schedule; /* which may change between runs */
    Arena *arena;
    Tensor *registers;
    Arena **fixed_values; /* by register */
};

ModelWalk walk_create(Arena *arena, const Machine *machine, const Model *model, const Schedule *schedule);
int walk_register_count(const ModelWalk *walk);

/* Checks a shape against the input's, and puts it in that register. */
Status walk_set_input(ModelWalk *walk, const Value *input, const Shape *shape, Error *err);
/* Leaves the outputs in their registers. */
Status walk_model(ModelWalk *walk, Error *err);
/* Makes sure that the machine has a register's value. */
Status walk_unfix(ModelWalk *walk, int number, Error *err);
