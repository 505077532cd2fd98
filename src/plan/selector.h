/* Choosing each kernel's family and tactic: the one that won a timing, or else the one with the lowest estimate. */
#pragma once

#include "plan/family.h"

/* The winner of a timing. */
typedef struct Winner {
    uint64_t kernel;    /* its selector_key */
    const char *tactic; /* its tactic_label */
} Winner;

/* Each device has one. */
struct Selector {
    Arena *arena;
    const Family *const *families; /* the most specialized first, and null last */
    Hardware hardware;
    const Route *route;
    uint64_t seed; /* changes with the families' code, which makes old timings void */
    /* The first tactic that needs no compiling, or null. May itself be null. */
    const Tactic *(*settle)(void *device, const Problem *problem, const Tactics *ranked);
    void *device;
    bool has_twins;      /* no family looks at the values of a constant, so twins are planned once */
    struct Known *known; /* what its families have worked out about constants, for all plans. May be null. */
    VEC(Winner) winners;
    Table winners_by_kernel;
};

Problem selector_problem(const Selector *selector, const Plan *plan, const Kernel *kernel);

/* Whether any family does. */
bool selector_takes(const Selector *selector, const Plan *plan, const Kernel *kernel);
/* What the first family to take the kernel says. */
bool selector_wants_layout(const Selector *selector, const Problem *problem, int operand, Access *layout);
/* All that the route allows, the most promising first. There is at least one. */
Tactics selector_rank(Arena *arena, const Selector *selector, const Problem *problem);
/* From 0, where a kernel's tactics are not timed, to EVERY_TACTIC. */
enum { EVERY_TACTIC = 5 };
int selector_effort(const Route *route, const Kernel *kernel);
/* The first few that are ranked, as many as the route's effort allows. Only one if the kernel is too small to matter.
 */
Tactics selector_candidates(Arena *arena, const Selector *selector, const Problem *problem);
/* Gives each kernel its `tactic`, and its `refusal`. */
void selector_choose(Arena *arena, const Selector *selector, Plan *plan);
/* The same for one kernel, after its first twin. `room` is for the tactic, and the arena for its draft. The `likely`
 * tactics, which may be null, are tried first. */
void selector_choose_for(Arena *arena, const Selector *selector, const Plan *plan, Kernel *kernel,
                         const Tactics *likely, Tactic *room);

/* Stands for a kernel's work. Weights, scales and addresses are left out, so other models find it again. */
uint64_t selector_key(const Selector *selector, const Kernel *kernel);
/* The family's name and the tactic's. */
const char *tactic_label(Arena *arena, const Tactic *tactic);

/* Null if the kernel has not been timed. */
const char *selector_winner(const Selector *selector, uint64_t kernel);
/* The first winner for a kernel stands. */
void selector_add_winner(Selector *selector, uint64_t kernel, const char *tactic);
/* A new object, {"<kernel>": "<tactic>", ...}, in the order of the keys. */
json_t *selector_export_winners(const Selector *selector);
void selector_import_winners(Selector *selector, const json_t *winners);
