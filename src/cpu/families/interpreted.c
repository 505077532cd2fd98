/* Steps alone: maps, and rows with reductions. */
#include "cpu/costs.h"
#include "cpu/steps.h"

static Status run_steps(const Task *task, const Run *run, Error *err)
{
    (void)err;
    steps_run(task->steps, run, NULL);
    return KILN_OK;
}

static bool is_map(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_MAP;
}

static bool is_reduction(const Problem *problem)
{
    return problem->kernel->kind == KERNEL_REDUCE;
}

static void offer(const Problem *problem, Tactics *tactics)
{
    add_tactic(tactics, 0, cpu_microseconds(problem, 1), "interpreted");
}

static void write_task(Draft *draft, const Tactic *tactic)
{
    (void)tactic;
    draft->task->run = run_steps;
}

const Family cpu_map_family = {"map", is_map, .offer = offer, .write = write_task};
const Family cpu_reduce_family = {"reduce", is_reduction, .offer = offer, .write = write_task};
