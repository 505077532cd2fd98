#include "engine/file.h"

#include <errno.h>
#include <string.h>
#include <xxhash.h>

#include "base/json.h"

static const char MAGIC[8] = "\x89kiln\r\n\x1a";
enum { FORMAT_VERSION = 1, SECTION_ALIGNMENT = 64 };

typedef enum SectionKind { RECORD, GRAPH, WEIGHTS, KERNELS, SECTION_COUNT } SectionKind;

static const char TAGS[SECTION_COUNT][8] = {"record", "graph", "weights", "kernels"};

/* On disk as they are here, little-endian. The header's checksum covers the table and the fields before it. */
typedef struct Header {
    char magic[8];
    uint32_t version, section_count;
    uint64_t checksum;
} Header;

/* A section starts where the padding of the one before ends. Its checksum covers its own padding. */
typedef struct Section {
    char tag[8];
    uint64_t size, checksum;
} Section;

static uint64_t padded(uint64_t size)
{
    return round_up((int64_t)size, SECTION_ALIGNMENT);
}

static uint64_t table_checksum(const Header *header, const void *table)
{
    const size_t size = padded(sizeof *header + header->section_count * sizeof(Section)) - sizeof *header;
    return XXH3_64bits_withSeed(table, size, XXH3_64bits(header, offsetof(Header, checksum)));
}

bool engine_file_is_engine(Bytes contents)
{
    return contents.size >= sizeof MAGIC && !memcmp(contents.data, MAGIC, sizeof MAGIC);
}

/* ---- Writing ---- */

typedef struct Output {
    FILE *stream;
    XXH3_state_t *hash;
    uint64_t size; /* of the section so far */
} Output;

static void release_hash(void *hash)
{
    XXH3_freeState(hash);
}

static XXH3_state_t *create_hash(Arena *arena)
{
    XXH3_state_t *hash = XXH3_createState();
    if (!hash)
        raise_error(KILN_NO_MEMORY, "out of memory");
    arena_own(arena, release_hash, hash);
    XXH3_64bits_reset(hash);
    return hash;
}

static void put(void *state, const void *bytes, size_t size)
{
    Output *output = state;
    if (!size)
        return;
    fwrite(bytes, 1, size, output->stream);
    XXH3_64bits_update(output->hash, bytes, size);
    output->size += size;
}

static Section end_section(Output *output, SectionKind kind)
{
    static const char zeros[SECTION_ALIGNMENT];
    Section section = {.size = output->size};
    memcpy(section.tag, TAGS[kind], sizeof section.tag);
    put(output, zeros, padded(section.size) - section.size);
    section.checksum = XXH3_64bits_digest(output->hash);
    XXH3_64bits_reset(output->hash);
    output->size = 0;
    return section;
}

Status engine_file_write(Arena *arena, const EngineFile *file, const char *path, Error *err)
{
    SplitModel split;
    NewFile *target = NULL;
    TRY(onnx_split(arena, file->model, TAGS[WEIGHTS], &split, err));
    TRY(new_file_open(arena, path, &target, err));
    const char *record = json_text(arena, file->record, JSON_COMPACT | JSON_SORT_KEYS);
    struct {
        Header header;
        Section table[SECTION_COUNT];
        char padding[SECTION_ALIGNMENT];
    } front = {{.version = FORMAT_VERSION, .section_count = SECTION_COUNT}};
    const size_t front_size = padded(sizeof front.header + sizeof front.table);
    fwrite(&front, 1, front_size, target->stream);

    Output output = {target->stream, create_hash(arena)};
    put(&output, record, strlen(record));
    front.table[RECORD] = end_section(&output, RECORD);
    put(&output, split.message.data, split.message.size);
    front.table[GRAPH] = end_section(&output, GRAPH);
    onnx_emit_weights(&split, put, &output);
    front.table[WEIGHTS] = end_section(&output, WEIGHTS);
    put(&output, file->kernels.data, file->kernels.size);
    front.table[KERNELS] = end_section(&output, KERNELS);

    memcpy(front.header.magic, MAGIC, sizeof MAGIC);
    front.header.checksum = table_checksum(&front.header, (const char *)&front + sizeof front.header);
    if (fseek(target->stream, 0, SEEK_SET))
        return fail(err, KILN_IO_FAILED, "cannot write %s: %s", path, strerror(errno));
    fwrite(&front, 1, front_size, target->stream);
    return new_file_commit(target, err);
}

/* ---- Reading ---- */

static Status damaged(const char *part, Error *err)
{
    return fail(err, KILN_BAD_MODEL, "the engine is damaged or cut short (in its %s); copy or build it again", part);
}

/* In pieces, so that checking the weights does not leave them all resident. */
static uint64_t checksum_mapped(Arena *arena, Bytes bytes)
{
    enum { PIECE = 16 << 20 };
    XXH3_state_t *hash = create_hash(arena);
    for (size_t at = 0; at < bytes.size; at += PIECE) {
        const Bytes piece = {bytes.data + at, min_i64(PIECE, (int64_t)(bytes.size - at))};
        XXH3_64bits_update(hash, piece.data, piece.size);
        file_drop_pages(piece);
    }
    return XXH3_64bits_digest(hash);
}

static Status find_sections(Arena *arena, Bytes file, Bytes *sections, Error *err)
{
    const Header *header = (const Header *)file.data;
    if (file.size < sizeof *header)
        return damaged("header", err);
    const Section *table = (const Section *)(header + 1);
    uint64_t at = padded(sizeof *header + header->section_count * sizeof *table);
    if (at > file.size || header->checksum != table_checksum(header, table))
        return damaged("header", err);
    if (header->version > FORMAT_VERSION)
        return fail(err, KILN_UNSUPPORTED, "the engine has format %u, and this kiln reads up to %d; upgrade kiln",
                    header->version, FORMAT_VERSION);
    for (const Section *section = table; section < table + header->section_count; section++) {
        if (section->size > file.size || padded(section->size) > file.size - at ||
            checksum_mapped(arena, (Bytes){file.data + at, padded(section->size)}) != section->checksum)
            return damaged(arena_format(arena, "%.8s", section->tag), err);
        for (SectionKind kind = 0; kind < SECTION_COUNT; kind++)
            if (!memcmp(section->tag, TAGS[kind], sizeof section->tag))
                sections[kind] = (Bytes){file.data + at, section->size};
        at += padded(section->size);
    }
    return at == file.size ? KILN_OK : damaged("length", err);
}

Status engine_file_read(Arena *arena, const ModelFile *stored, EngineFile *file, Error *err)
{
    const char *path = stored->name;
    Bytes sections[SECTION_COUNT] = {0};
    TRY(add_context(err, find_sections(arena, stored->contents, sections, err), "%s", path));
    file->record = json_owned(arena, json_loadb((const char *)sections[RECORD].data, sections[RECORD].size, 0, NULL));
    if (!json_is_object(file->record))
        return add_context(err, damaged("record", err), "%s", path);
    file->kernels = sections[KERNELS];
    return onnx_join(arena, stored, sections[GRAPH], sections[WEIGHTS], &file->model, err);
}
