/* What makes a primitive well formed. The builders and the verifier share these rules. */
#pragma once

#include "primitives/program.h"

/* Checks a primitive's operands and attributes, and fills in its type and shape where they follow from those.
 * Fails with KILN_BAD_MODEL. */
Status prim_infer(Prim *prim, Error *err);
