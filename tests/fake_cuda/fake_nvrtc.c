/* A stand-in for NVRTC, for tests of which kernels an engine has. Its code is only fit for the fake driver. */
#include <string.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC visibility push(default)
// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)

static const int CAPABILITIES[] = {86, 90};
static const char CODE[] = "no code";

// clang-format off
int nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = sizeof CAPABILITIES / sizeof *CAPABILITIES; return 0; }
int nvrtcGetSupportedArchs(int *known) { memcpy(known, CAPABILITIES, sizeof CAPABILITIES); return 0; }
int nvrtcCreateProgram(void **program, const char *text, const char *name, int count, const char *const *headers,
                       const char *const *names) { return 0; }
int nvrtcCompileProgram(void *program, int count, const char *const *options) { return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { *size = 0; return 0; }
int nvrtcGetProgramLog(void *program, char *log) { return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = sizeof CODE; return 0; }
int nvrtcGetCUBIN(void *program, void *code) { memcpy(code, CODE, sizeof CODE); return 0; }
int nvrtcDestroyProgram(void **program) { return 0; }
// clang-format on
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)
