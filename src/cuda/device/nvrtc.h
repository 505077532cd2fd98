/* Finds and loads NVRTC, which does not come with the driver. A machine may have several, from toolkits and from pip.
 */
#pragma once

#include "base/arena.h"

typedef struct Nvrtc {
    int (*create)(void **, const char *, const char *, int, const char *const *, const char *const *);
    int (*compile)(void *, int, const char *const *);
    int (*log_size)(void *, size_t *), (*log)(void *, char *);
    int (*code_size)(void *, size_t *), (*code)(void *, void *);
    int (*ptx_size)(void *, size_t *), (*ptx)(void *, void *);
    int (*destroy)(void **);
    const char *path;
    int version;       /* as the driver counts: 12040 is 12.4 */
    bool suits_driver; /* the driver can load what it makes, or there is no driver */
} Nvrtc;

/* The first that knows the target, such as "sm_86" or "compute_80", and suits this machine's driver. Failing that, one
 * that only knows the target, since the code may be for another machine. KILN_NVRTC names the only one to try. */
Status nvrtc_load(Arena *arena, const char *target, Nvrtc *nvrtc, Error *err);

/* A sentence on what to install for this target and this machine's driver. */
const char *nvrtc_advice(Arena *arena, const char *target);
