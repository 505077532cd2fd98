/* From a tactic to the whole text of its kernel. */
#pragma once

#include "cuda/emit/draft.h"

Draft draft_kernel(Arena *arena, const Problem *problem, const Tactic *tactic);
const char *draft_text(const Draft *draft);
