#include "api.h"

#include "../machine.h"
#include "../status.h"
#include "schedule.h"

using namespace sl;

int32_t sl_matrix_create(const sl_matrix_source* source, sl_matrix** matrix) {
  return guarded([&] {
    require(source && matrix);
    *matrix = new sl_matrix(*source, *active_instruction_set().fused);
  });
}

void sl_matrix_destroy(sl_matrix* matrix) { delete matrix; }

int32_t sl_program_create(const sl_step* steps, int64_t count, sl_program** program) {
  return guarded([&] {
    require(steps && is_size(count) && program);
    *program = new sl_program(steps, count);
  });
}

void sl_program_destroy(sl_program* program) { delete program; }

int32_t sl_program_run(const sl_program* program, const sl_call* call) {
  return guarded([&] {
    require(program && call && is_size(call->threads) && is_size(call->samples));
    require(call->spaces && call->tensors);
    fused::run(*program, *call);
  });
}
