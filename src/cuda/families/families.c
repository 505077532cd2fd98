#include "cuda/families/families.h"

#define FAMILY(name) extern const Family name##_family;
#include "cuda/families/list.h"
#undef FAMILY

const Family *const GPU_FAMILIES[] = {
#define FAMILY(name) &name##_family,
#include "cuda/families/list.h"
    NULL};
