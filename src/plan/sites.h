/* A site is a place where a knob acts, together with all that are like it, as the same place in each layer is. It is
 * known by a hash of the work there, with its sizes. A route may give a knob another value at one site. */
#pragma once

#include "passes/rewriter.h"
#include "plan/plan.h"

/* Of a kernel's work, without its weights, scales and addresses. */
uint64_t kernel_work_hash(const Kernel *kernel);
uint32_t kernel_site(const Kernel *kernel);

bool is_off_at(const Route *route, Knob knob, uint32_t site);
bool is_off_everywhere(const Route *route, Knob knob);
/* Notes in the plan that the knob has acted there. */
void note_site(Plan *plan, Knob knob, uint32_t site, const Names *nodes);

typedef struct SitedRule {
    Rule *rule;
    Knob knob;
    const Route *route;
    Plan *plan;
} SitedRule;

/* Applies the rewriter's `sited` rule, except where the route turns it off. */
Prim *apply_at_sites(Rewriter *r, Prim *prim);
