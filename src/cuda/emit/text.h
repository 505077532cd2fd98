/* From a tactic to the whole text of its kernel. */
#pragma once

#include "cuda/emit/draft.h"

Draft draft_kernel(Arena *arena, const Problem *problem, const Tactic *tactic);
/* The same arguments and launch, but its text is a digest. */
Draft sketch_kernel(Arena *arena, const Problem *problem, const Tactic *tactic);
const char *draft_text(const Draft *draft);
