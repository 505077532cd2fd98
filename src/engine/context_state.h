/* The inside of a context, for the files that make it up. */
#pragma once

#include "engine/stages.h"
#include "engine/state.h"

struct Context {
    ModelWalk walk;
    Engine *engine;
    const Backend *backend;
    Queue *queue;
    Stages stages;
    MemoryPool pool;
    Allocation **held; /* by register */
    Allocation workspace;
    Values inputs;                 /* of this run: those that must be given, and then the optional ones that were */
    Table schedules;               /* for each set of optional inputs that has been given */
    const Tensor *optional_inputs; /* for the next inputs; may be null */
    Allocation *lent_inputs, *lent_outputs; /* the caller's memory */
    bool *is_placed;                        /* by output: the caller has been asked for room */
    IndexFault *fault;                      /* that kernels write */
    bool has_inputs, has_warned, ignores_bad_indices;
    int replayed_run; /* or -1 */
    uint64_t random_state;
    Call call;         /* that is under way */
    KeptState *states; /* one for each of the engine's */
};

/* Whether a register is a port of some state, which the caller neither gives nor gets. */
static inline bool is_state(const Context *context, int number)
{
    return state_in_register(&context->engine->states, number) != NULL;
}

/* The tensor in a register. Its `data` is a device address. */
static inline Tensor held_tensor(const Context *context, int number)
{
    const Tensor *known = &context->walk.registers[number];
    return (Tensor){known->type, known->shape, context->held[number]->address};
}
