/* What the passes report besides their program. */
#pragma once

#include "primitives/program.h"

/* What became of one block that looked like attention. */
typedef struct AttentionNote {
    const char *node;          /* its softmax */
    DType type;                /* of Q, K and V */
    const char *why_not_fused; /* null if it was */
} AttentionNote;

typedef VEC(AttentionNote) AttentionNotes;
