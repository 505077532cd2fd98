#include "base/file_kinds.h"

#include <string.h>

#include "base/containers.h"

#define CHECKPOINT "a PyTorch checkpoint; export the model with torch.onnx.export, or save data with numpy.save"
#define TENSORRT "a TensorRT engine, which only TensorRT can run; give the ONNX file that it was built from"
#define WEB_PAGE "a web page; download the raw file again"

static const struct {
    size_t offset;
    const char *mark, *inside, *explanation; /* the second, if set, must be among the first bytes too */
} KINDS[] = {
    {0, "version https://git-lfs", NULL, "a Git LFS pointer, and not the file itself; run \"git lfs pull\""},
    {0, "PK\3\4", "data.pkl", CHECKPOINT},
    {0, "\x80\2\x8a\n", NULL, CHECKPOINT},
    {8, "{\"", "\"dtype\"", "a safetensors file, with weights and no graph; export the model to ONNX"},
    {0, "ftrt", NULL, TENSORRT},
    {0, "ptrt", NULL, TENSORRT},
    {0, "<!DOCTYPE", NULL, WEB_PAGE},
    {0, "<!doctype", NULL, WEB_PAGE},
    {0, "\x1f\x8b", NULL, "compressed with gzip; unpack it"},
};

Status explain_wrong_file(Error *err, Status status, const char *path, Bytes contents)
{
    const size_t front = contents.size < 4096 ? contents.size : 4096;
    if (status == KILN_OK)
        return status;
    for (int i = 0; i < COUNT_OF(KINDS); i++) {
        const size_t length = strlen(KINDS[i].mark);
        if (front >= KINDS[i].offset + length && !memcmp(contents.data + KINDS[i].offset, KINDS[i].mark, length) &&
            (!KINDS[i].inside || memmem(contents.data, front, KINDS[i].inside, strlen(KINDS[i].inside))))
            return fail(err, status, "%s is %s", path, KINDS[i].explanation);
    }
    return front ? status : fail(err, status, "%s is empty; copy or save it again", path);
}
