/* Stands in front of the library, and starts each set of options with KILN_TEST_ROUTE. That reaches the command, a
 * sweep's workers and Python alike, and a route that a test gives still wins. */
#include <dlfcn.h>
#include <stdlib.h>

#include "kiln/kiln.h"

kiln_status kiln_options_create(kiln_options **options, kiln_error *err)
{
    __typeof__(&kiln_options_create) create = dlsym(RTLD_NEXT, "kiln_options_create");
    const kiln_status status = create(options, err);
    return status == KILN_OK ? kiln_options_set(*options, "route", getenv("KILN_TEST_ROUTE"), err) : status;
}
