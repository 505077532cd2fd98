/* Operators that kiln writes in terms of the standard ones, so that precision and fusion see nothing new. */
#pragma once

#include "ops/expand/expansion.h"

/* Null past the last. */
const VendorFamily *vendor_family(int index);

/* Expands other tools' fused operators and plug-ins, and turns sequences and optionals into tensors. Raises the model's
 * opset if there is anything to expand. Operators that kiln does not know are left for ops_check_supported. */
Status ops_expand(Model *model, Error *err);
