#include "cuda/device/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/containers.h"
#include "base/file.h"

enum { MAJOR = 1000, MINOR = 10, OLDEST_VERSION = 12000 };

#define LIBRARY "libnvrtc.so.1[2-9]"
#define IN_PIP "python3*/*-packages/nvidia/*/lib/" LIBRARY

/* ---- Where to look ---- */

typedef struct Places {
    Arena *arena;
    Names paths;
} Places;

static void release_matches(void *matches)
{
    globfree(matches);
}

/* `folder` is taken as it is, and may be null. One that is not absolute would load code from wherever kiln is run. */
static void add_matches(Places *places, const char *folder, const char *pattern)
{
    if (!folder || *folder != '/')
        return;
    Text whole = text_create(places->arena);
    for (const char *at = folder; *at; at++)
        text_format(&whole, "%s%c", strchr("*?[\\", *at) ? "\\" : "", *at);
    text_format(&whole, "/%s", pattern);
    glob_t *matches = NEW(places->arena, glob_t);
    arena_own(places->arena, release_matches, matches);
    glob(whole.chars, GLOB_BRACE, NULL, matches);
    for (size_t i = 0; i < matches->gl_pathc; i++)
        PUSH(places->arena, places->paths, matches->gl_pathv[i]);
}

/* The variable holds folders with colons between. */
static void add_from_variable(Places *places, const char *name, const char *pattern)
{
    const char *value = secure_getenv(name);
    char *rest = value ? arena_string(places->arena, value) : NULL;
    while (rest)
        add_matches(places, strsep(&rest, ":"), pattern);
}

/* Beside a wheel's library, or in a checkout's .venv. The way up may pass a folder that anyone can write to. */
static void add_near_kiln(Places *places)
{
    Dl_info self;
    const char *path = dladdr((void *)add_near_kiln, &self) ? real_path(places->arena, self.dli_fname) : NULL;
    if (!path)
        return;
    Places near = {places->arena};
    add_matches(&near, arena_format(places->arena, "%.*s", (int)(basename(path) - path), path),
                "{../../nvidia/*/lib/" LIBRARY ",{.,../.venv/lib,../../.venv/lib}/" IN_PIP "}");
    for (int i = 0; i < near.paths.count; i++) {
        struct stat link, file;
        if (!lstat(near.paths.items[i], &link) && !stat(near.paths.items[i], &file) && link.st_uid == file.st_uid &&
            (file.st_uid == 0 || file.st_uid == geteuid()))
            PUSH(places->arena, places->paths, near.paths.items[i]);
    }
}

/* In the order of preference, which docs/installing.md gives. */
static Names list_places(Arena *arena)
{
    static const char under_prefix[] = "{{lib64,lib}/" LIBRARY ",lib/" IN_PIP "}";
    Places places = {arena};
    add_from_variable(&places, "KILN_NVRTC_PATH", LIBRARY);
    PUSH(arena, places.paths, "libnvrtc.so.13");
    PUSH(arena, places.paths, "libnvrtc.so.12");
    static const char *const prefixes[] = {"CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"};
    for (int i = 0; i < COUNT_OF(prefixes); i++)
        add_from_variable(&places, prefixes[i], under_prefix);
    add_matches(&places, "/", "{usr/local,opt}/cuda*/lib64/" LIBRARY);
    add_near_kiln(&places);
    add_from_variable(&places, "PATH", arena_format(arena, "../%s", under_prefix));
    add_from_variable(&places, "HOME", "{.local,.pyenv/versions/*}/lib/" IN_PIP);
    return places.paths;
}

/* ---- Which to take ---- */

/* Zero if there is none. This does not start the driver. */
static int driver_version(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*ask)(int *) = driver ? dlsym(driver, "cuDriverGetVersion") : NULL;
    int version = 0;
    return ask && !ask(&version) ? version : 0;
}

static int capability_in(const char *target)
{
    return (int)strtol(target + strcspn(target, "0123456789"), NULL, 10);
}

static bool knows_target(Arena *arena, void *library, const char *target)
{
    int (*count_known)(int *) = dlsym(library, "nvrtcGetNumSupportedArchs");
    int (*list_known)(int *) = dlsym(library, "nvrtcGetSupportedArchs");
    int count = 0;
    if (!count_known || !list_known || count_known(&count))
        return false;
    int *known = NEW_ARRAY(arena, int, count);
    list_known(known);
    for (int i = 0; i < count; i++)
        if (known[i] == capability_in(target))
            return true;
    return false;
}

typedef enum Fitness { ABSENT, LACKS_TARGET, TOO_NEW, SAME_MAJOR, SUITS } Fitness;

typedef struct Candidate {
    Fitness fitness;
    void *library;
    int version;
} Candidate;

/* A driver loads machine code from any NVRTC of its own major version, but PTX only from one that is no newer. */
static Candidate examine(Arena *arena, const char *path, const char *target, int driver)
{
    void *library = dlopen(path, RTLD_NOW);
    int (*ask)(int *, int *) = library ? dlsym(library, "nvrtcVersion") : NULL;
    int major = 0, minor = 0;
    if (!ask || ask(&major, &minor))
        return (Candidate){ABSENT};
    Candidate candidate = {TOO_NEW, library, major * MAJOR + minor * MINOR};
    if (candidate.version < OLDEST_VERSION || !knows_target(arena, library, target))
        candidate.fitness = LACKS_TARGET;
    else if (!driver || candidate.version <= driver)
        candidate.fitness = SUITS;
    else if (major == driver / MAJOR && !strstr(target, "compute_"))
        candidate.fitness = SAME_MAJOR;
    return candidate;
}

const char *nvrtc_advice(Arena *arena, const char *target)
{
    const int driver = driver_version(), major = driver / MAJOR;
    if (driver < OLDEST_VERSION)
        return "install the CUDA toolkit, or \"pip install nvidia-cuda-nvrtc\" (nvidia-cuda-nvrtc-cu12 for CUDA 12)";
    const int minor = driver % MAJOR / MINOR;
    return arena_format(
        arena,
        "for %s and this driver, install the CUDA %d.%d toolkit, or \"pip install nvidia-cuda-nvrtc%s~=%d.%d.0\"",
        target, major, minor, major == 12 ? "-cu12" : "", major, minor);
}

/* NVRTC asks the loader for its builtins by name, and pip's 13.0 does not tell it where to look. Once the one beside it
 * is loaded, that name is known. */
static void load_builtins(Arena *arena, const char *path, int version)
{
    dlopen(arena_format(arena, "%.*slibnvrtc-builtins.so.%d.%d", (int)(basename(path) - path), path, version / MAJOR,
                        version % MAJOR / MINOR),
           RTLD_NOW);
}

static Candidate choose(Arena *arena, const Names *paths, const char *target)
{
    const int driver = driver_version();
    Candidate best = {ABSENT};
    for (int i = 0; i < paths->count; i++) {
        const Candidate candidate = examine(arena, paths->items[i], target, driver);
        if (candidate.fitness == SUITS)
            return candidate;
        if (candidate.fitness > best.fitness)
            best = candidate;
    }
    return best;
}

Status nvrtc_load(Arena *arena, const char *target, Nvrtc *nvrtc, Error *err)
{
    const char *named = secure_getenv("KILN_NVRTC");
    const bool is_named = named && *named;
    const Names paths = is_named ? (Names){&named, 1} : list_places(arena);
    const Candidate best = choose(arena, &paths, target);
    const char *where = is_named ? arena_format(arena, " at KILN_NVRTC, which is %s", named) : "";
    if (best.fitness == ABSENT)
        return fail(err, KILN_DEVICE_FAILED,
                    "kernels need compiling, and NVRTC, which does not come with the driver, was not found%s; %s",
                    where, nvrtc_advice(arena, target));
    if (best.fitness == LACKS_TARGET)
        return fail(err, KILN_DEVICE_FAILED, "NVRTC %d.%d%s cannot compile for %s; %s", best.version / MAJOR,
                    best.version % MAJOR / MINOR, where, target, nvrtc_advice(arena, target));
    void *library = best.library;
    *nvrtc = (Nvrtc){dlsym(library, "nvrtcCreateProgram"),      dlsym(library, "nvrtcCompileProgram"),
                     dlsym(library, "nvrtcGetProgramLogSize"),  dlsym(library, "nvrtcGetProgramLog"),
                     dlsym(library, "nvrtcGetCUBINSize"),       dlsym(library, "nvrtcGetCUBIN"),
                     dlsym(library, "nvrtcGetPTXSize"),         dlsym(library, "nvrtcGetPTX"),
                     dlsym(library, "nvrtcDestroyProgram"),     .version = best.version,
                     .suits_driver = best.fitness >= SAME_MAJOR};
    Dl_info file;
    const char *real = dladdr(dlsym(library, "nvrtcVersion"), &file) ? real_path(arena, file.dli_fname) : NULL;
    nvrtc->path = real ? real : "";
    load_builtins(arena, nvrtc->path, best.version);
    return KILN_OK;
}
