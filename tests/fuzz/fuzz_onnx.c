#include "harness.h"

Status fuzz(Arena *arena, Bytes input, Error *err)
{
    return plan_and_run(arena, input, err);
}
