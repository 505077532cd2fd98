/* kiln: compiles ONNX models, checks them on your data, and runs them. This header includes the whole interface.
 *
 * A call that returns a status fills in `err` when it fails; `err` may be null. The library never prints and never
 * exits. Objects are opaque, options go by name, and reports are JSON, so all three can grow from release to release.
 */
#ifndef KILN_H
#define KILN_H

#include "kiln/jobs.h"
#include "kiln/options.h"
#include "kiln/runtime.h"
#include "kiln/serving.h"
#include "kiln/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Such as "0.1.0". */
KILN_API const char *kiln_version(void);

/* Such as "fp32" or "int64". */
KILN_API const char *kiln_dtype_name(kiln_dtype type);

#ifdef __cplusplus
}
#endif
#endif
