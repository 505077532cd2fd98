/* A kernel with parts of several kinds. Each is drafted as a kernel by itself, and then goes into a namespace. */
#pragma once

#include "cuda/emit/draft.h"

/* An empty draft for the part. */
Draft begin_part(const Draft *whole, const Kernel *part);
/* Its text becomes the namespace `name`, and its arguments become args.`name`. */
void end_part(Draft *whole, const Draft *part, const char *name);

/* Emits fetch_early(args), which brings the small constants that the kernel's steps load into L2. A short kernel
 * calls it while the one before still runs, and then has no trip to memory left. */
void write_early_fetches(Draft *draft);
