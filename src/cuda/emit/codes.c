#include "cuda/emit/codes.h"

static const Operand *parameters_of(const Kernel *kernel)
{
    return &kernel->operands[kernel->operand_count - 1];
}

bool has_zero_points(const Kernel *kernel)
{
    return from_last(&parameters_of(kernel)->shape, 1) == 2;
}

void add_codes(Draft *draft)
{
    const Encoding *encoding = &draft->kernel->attr.encoding;
    const Operand *parameters = parameters_of(draft->kernel), *codes = parameters - 1;
    define_type(draft, "In", parameters->type);
    define(draft, "FORMAT", encoding->format);
    define(draft, "ZERO_POINT", has_zero_points(draft->kernel) ? -1 : encoding->zero_point);
    add_address(draft, "codes", codes->buffer, codes->type, codes->access.offset);
    add_address(draft, "parameters", parameters->buffer, parameters->type, parameters->access.offset);
    add_index(draft, "blocks", parameters->shape.dims[1]);
    add_extent(draft, "block", encoding->block);
}
