// The kernels as XLA calls them. Their callers in `slicewise.ops` say what each array is.

#include "attention.h"
#include "delta.h"
#include "grouped.h"
#include "linear.h"
#include "logits.h"
#include "matmul.h"
#include "paged.h"
#include "rows.h"
#include "softmax.h"
#include "table.h"

namespace {

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

auto with_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

Packed packed(U32 buffer) {
  auto shape = buffer.dimensions();
  return {buffer.typed_data(), shape[0], shape[1], 2 * (shape[2] - 2), shape[3]};
}

// Calls `use` with one matrix of a stack. As in XLA, a place out of range stands for the nearest.
template <typename Use>
ffi::Error with_matrix(ffi::AnyBuffer stack, S32 place, Use use) {
  auto shape = stack.dimensions();
  Index start = std::clamp<Index>(*place.typed_data(), 0, shape[0] - 1) * shape[1] * shape[2];
  if (stack.element_type() == ffi::F32) {
    use(Matrix<float>{stack.typed_data<float>() + start, shape[1], shape[2]});
  } else {
    use(Matrix<uint16_t>{stack.typed_data<uint16_t>() + start, shape[1], shape[2]});
  }
  return ffi::Error::Success();
}

ffi::Error Pack(ffi::ThreadPool pool, ffi::AnyBuffer stack, S32 place, Out<U32> out, bool by_rows) {
  return with_matrix(stack, place, [&](auto x) {
    by_rows ? pack_rows(pool, x, packed(*out)) : pack_columns(pool, x, packed(*out));
  });
}

// The arguments are pairs of operands. An odd last one shares the result's memory, and is added to.
ffi::Error Multiply(ffi::ThreadPool pool, ffi::RemainingArgs all, Out<F32> out) {
  std::vector<std::pair<Packed, Packed>> terms;
  for (size_t i = 0; i + 1 < all.size(); i += 2) {
    terms.emplace_back(packed(*all.get<U32>(i)), packed(*all.get<U32>(i + 1)));
  }
  Index rows = out->dimensions()[0], columns = out->dimensions()[1];
  multiply(pool, terms, {out->typed_data(), columns, rows, columns, all.size() % 2 == 1});
  return ffi::Error::Success();
}

// By its last two axes.
Dense dense(F32 x) {
  auto shape = x.dimensions().last(2);
  return {x.typed_data(), shape[0], shape[1]};
}

std::vector<Dense> dense(ffi::RemainingArgs all, size_t start, size_t stop) {
  std::vector<Dense> found;
  for (size_t i = start; i < stop; i++) found.push_back(dense(*all.get<F32>(i)));
  return found;
}

std::vector<Dense> dense(ffi::RemainingRets all) {
  std::vector<Dense> found;
  for (size_t i = 0; i < all.size(); i++) found.push_back(dense(**all.get<F32>(i)));
  return found;
}

Groups groups(S32 sizes, F32 x) {
  return {sizes.typed_data(), sizes.dimensions()[0], x.dimensions()[0]};
}

ffi::Error GroupedForward(ffi::ThreadPool pool, S32 sizes, F32 x, ffi::RemainingArgs weights,
                          ffi::RemainingRets outs) {
  grouped_forward(pool, groups(sizes, x), dense(x), dense(weights, 0, weights.size()), dense(outs));
  return ffi::Error::Success();
}

// The arguments are the results' gradients, and then as many weights.
ffi::Error GroupedToInput(ffi::ThreadPool pool, S32 sizes, ffi::RemainingArgs all, Out<F32> dx) {
  size_t count = all.size() / 2;
  grouped_to_input(pool, groups(sizes, *dx), dense(all, 0, count), dense(all, count, 2 * count),
                   dense(*dx));
  return ffi::Error::Success();
}

ffi::Error GroupedToWeights(ffi::ThreadPool pool, S32 sizes, F32 x, ffi::RemainingArgs dys,
                            ffi::RemainingRets dws) {
  grouped_to_weights(pool, groups(sizes, x), dense(x), dense(dys, 0, dys.size()), dense(dws));
  return ffi::Error::Success();
}

Matrix<float> matrix(F32 x) { return {x.typed_data(), x.dimensions()[0], x.dimensions()[1]}; }

// Each group of rows meets its own matrix of every stack. Codes are followed by their scales.
template <typename Value>
void multiply_stacks(ffi::ThreadPool& pool, F32 x, const Groups& groups, Index place,
                     ffi::RemainingArgs stacks, const std::vector<Dense>& outs) {
  std::vector<Product<Value>> products;
  for (size_t i = 0; i < outs.size(); i++) {
    auto matrix_in = [&](size_t argument, Index group, auto type) {
      ffi::AnyBuffer stack = *stacks.get<ffi::AnyBuffer>(argument);
      Index layers = stack.dimensions()[0], size = stack.element_count() / layers / groups.count();
      Index number = std::clamp<Index>(place, 0, layers - 1) * groups.count() + group;
      return static_cast<decltype(type)*>(stack.untyped_data()) + number * size;
    };
    Index columns = outs[i].columns;
    for (Index group = 0; group < groups.count(); group++) {
      if (groups.is_empty(group)) continue;
      auto* absmax =
          stacks.size() > outs.size() ? matrix_in(outs.size() + i, group, uint16_t()) : nullptr;
      groups.in_pieces(group, [&](Index start, Index count, bool) {
        products.push_back({start, count, matrix_in(i, group, Value()), absmax, columns, columns,
                            outs[i].values + start * columns, columns});
      });
    }
    groups.zero_the_rest(outs[i]);
  }
  Linear<Value>(pool, matrix(x)).multiply(products);
}

ffi::Error MultiplyStacks(ffi::ThreadPool pool, F32 x, S32 sizes, S32 place,
                          ffi::RemainingArgs stacks, ffi::RemainingRets outs) {
  ffi::DataType type = stacks.get<ffi::AnyBuffer>(0)->element_type();
  auto multiply = type == ffi::F32   ? multiply_stacks<float>
                  : type == ffi::S8  ? multiply_stacks<int8_t>
                  : type == ffi::S16 ? multiply_stacks<int16_t>
                                     : multiply_stacks<uint16_t>;
  multiply(pool, x, groups(sizes, x), *place.typed_data(), stacks, dense(outs));
  return ffi::Error::Success();
}

ffi::Error MultiplyTable(ffi::ThreadPool pool, F32 x, ffi::AnyBuffer stack, S32 place,
                         Out<F32> out) {
  return with_matrix(stack, place,
                     [&](auto table) { table_product(pool, matrix(x), table, out->typed_data()); });
}

// Each of its blocks is a matrix and then that one's scales, and gives some of the result's
// columns.
ffi::Error MultiplyCodedTable(ffi::ThreadPool pool, F32 x, ffi::Buffer<ffi::S8> table,
                              Out<F32> out) {
  Index rows = out->dimensions()[0], entries = out->dimensions()[1], width = table.dimensions()[2];
  std::vector<Product<int8_t>> products;
  for (Index left = 0; left < entries; left += width) {
    const int8_t* codes = table.typed_data() + left * table.dimensions()[1];
    auto* absmax = reinterpret_cast<const uint16_t*>(codes + x.dimensions()[1] * width);
    products.push_back({0, rows, codes, absmax, std::min(width, entries - left), width,
                        out->typed_data() + left, entries});
  }
  Linear<int8_t>(pool, matrix(x)).multiply(products);
  return ffi::Error::Success();
}

// The rest are the new keys and values, or one latent, and as many pools. These share their memory
// with the later results.
ffi::Error AttendPaged(ffi::ThreadPool pool, F32 q, S32 table, S32 offset, S32 positions, S32 reach,
                       F32 sinks, ffi::RemainingArgs rest, float cap, Out<F32> out,
                       ffi::RemainingRets pools) {
  F32 keys = **pools.get<F32>(0), values = **pools.get<F32>(pools.size() - 1);
  auto shape = q.dimensions();
  Paged paged = {q.typed_data(),
                 rest.get<F32>(0)->typed_data(),
                 rest.get<F32>(pools.size() - 1)->typed_data(),
                 keys.typed_data(),
                 values.typed_data(),
                 table.typed_data(),
                 positions.typed_data(),
                 reach.typed_data(),
                 sinks.element_count() ? sinks.typed_data() : nullptr,
                 shape[0] * shape[1],
                 shape[1],
                 shape[2],
                 keys.dimensions()[1],
                 shape[3],
                 values.dimensions()[3],
                 keys.dimensions()[0],
                 table.dimensions()[1],
                 *offset.typed_data(),
                 cap};
  paged_attend(pool, paged, out->typed_data());
  return ffi::Error::Success();
}

Logits row_of(F32 x, Index row) { return {matrix(x).at(row, 0), x.dimensions()[1]}; }

ffi::Error Summarize(ffi::ThreadPool pool, F32 logits, F32 temperature, Out<S32> best,
                     Out<F32> sums) {
  Crew::run(pool, logits.dimensions()[0], [&](Index row) {
    store(sums->typed_data() + 4 * row,
          summarize(row_of(logits, row), temperature.typed_data()[row], best->typed_data() + row));
  });
  return ffi::Error::Success();
}

ffi::Error KeepBest(ffi::ThreadPool pool, F32 scores, F32 temperature, S32 top_k, F32 top_p,
                    Out<F32> kept, Out<F32> totals) {
  Index groups = kept->dimensions()[1], size = kept->dimensions()[2];
  Crew::run(pool, scores.dimensions()[0], [&](Index row) {
    keep_best(row_of(scores, row), temperature.typed_data()[row], top_k.typed_data()[row],
              top_p.typed_data()[row], groups, size, kept->typed_data() + row * groups * size,
              totals->typed_data() + row * groups);
  });
  return ffi::Error::Success();
}

Attention attention(F32 q, F32 k, F32 v, S32 segments, S32 window, float cap) {
  auto queries = q.dimensions(), keys = k.dimensions();
  return {q.typed_data(),
          k.typed_data(),
          v.typed_data(),
          segments.typed_data(),
          queries[0],
          queries[1],
          keys[1],
          queries[2],
          keys[2],
          queries[3],
          *window.typed_data(),
          cap};
}

ffi::Error Attend(ffi::ThreadPool pool, F32 q, F32 k, F32 v, S32 segments, S32 window, float cap,
                  Out<F32> out, Out<F32> log_sums) {
  attend(pool, attention(q, k, v, segments, window, cap), out->typed_data(),
         log_sums->typed_data());
  return ffi::Error::Success();
}

ffi::Error AttendBackward(ffi::ThreadPool pool, F32 q, F32 k, F32 v, S32 segments, S32 window,
                          float cap, F32 out, F32 log_sums, F32 d_out, Out<F32> dq, Out<F32> dk,
                          Out<F32> dv) {
  attend_backward(pool, attention(q, k, v, segments, window, cap), out.typed_data(),
                  log_sums.typed_data(), d_out.typed_data(), dq->typed_data(), dk->typed_data(),
                  dv->typed_data());
  return ffi::Error::Success();
}

auto attending() {
  return with_threads().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Attr<float>("cap");
}

// The gradient shares the logits' memory.
ffi::Error Softmax(ffi::ThreadPool pool, F32 logits, S32 targets, F32 weights, float cap,
                   float z_loss, Out<F32> gradient, Out<F32> tokens) {
  auto shape = logits.dimensions();
  CrossEntropy loss = {targets.typed_data(), weights.typed_data(), shape[0], shape[1], cap, z_loss};
  cross_entropy(pool, loss, gradient->typed_data(), reinterpret_cast<Token*>(tokens->typed_data()));
  return ffi::Error::Success();
}

Rows rows_of(F32 x) { return {x.dimensions()[0], x.dimensions()[1]}; }

ffi::Error Norm(ffi::ThreadPool pool, F32 x, F32 scales, S32 place, float eps, Out<F32> y) {
  Index row = std::clamp<Index>(*place.typed_data(), 0, scales.dimensions()[0] - 1);
  norm(pool, rows_of(x), x.typed_data(), matrix(scales).at(row, 0), eps, y->typed_data());
  return ffi::Error::Success();
}

ffi::Error NormBackward(ffi::ThreadPool pool, F32 x, F32 scale, F32 dy, float eps, Out<F32> dx,
                        Out<F32> d_scale) {
  norm_backward(pool, rows_of(x), x.typed_data(), scale.typed_data(), eps, dy.typed_data(),
                dx->typed_data(), d_scale->typed_data(), d_scale->dimensions()[0]);
  return ffi::Error::Success();
}

ffi::Error Rotate(ffi::ThreadPool pool, F32 x, F32 cos, F32 sin, Out<F32> y) {
  rotate(pool, rows_of(x), rows_of(cos).size, x.typed_data(), cos.typed_data(), sin.typed_data(),
         y->typed_data());
  return ffi::Error::Success();
}

Convolution convolution(F32 x, F32 taps, S32 positions) {
  auto shape = x.dimensions();
  return {x.typed_data(), taps.typed_data(),    positions.typed_data(),
          shape[1],       taps.dimensions()[0], {shape[0] * shape[1], shape[2]}};
}

ffi::Error Convolve(ffi::ThreadPool pool, F32 x, F32 taps, S32 positions, Out<F32> y) {
  convolve(pool, convolution(x, taps, positions), y->typed_data());
  return ffi::Error::Success();
}

ffi::Error ConvolveBackward(ffi::ThreadPool pool, F32 x, F32 taps, S32 positions, F32 dy,
                            Out<F32> dx, Out<F32> d_taps, Out<F32> room) {
  convolve_backward(pool, convolution(x, taps, positions), dy.typed_data(), dx->typed_data(),
                    d_taps->typed_data(), room->typed_data(), d_taps->dimensions()[0]);
  return ffi::Error::Success();
}

auto convolving() { return with_threads().Arg<F32>().Arg<F32>().Arg<S32>(); }

DeltaRule rule(F32 q, F32 k, F32 v, F32 g, F32 beta) {
  auto keys = k.dimensions(), values = v.dimensions();
  return {q.typed_data(),    k.typed_data(), v.typed_data(), g.typed_data(),
          beta.typed_data(), values[0],      values[1],      values[2],
          keys[2],           keys[3],        values[3]};
}

ffi::Error Delta(ffi::ThreadPool pool, F32 q, F32 k, F32 v, F32 g, F32 beta, Out<F32> out,
                 Out<F32> errors) {
  delta_rule(pool, rule(q, k, v, g, beta), out->typed_data(), errors->typed_data());
  return ffi::Error::Success();
}

ffi::Error DeltaBackward(ffi::ThreadPool pool, F32 q, F32 k, F32 v, F32 g, F32 beta, F32 errors,
                         F32 d_out, Out<F32> dq, Out<F32> dk, Out<F32> dv, Out<F32> dg,
                         Out<F32> d_beta) {
  delta_rule_backward(pool, rule(q, k, v, g, beta), errors.typed_data(), d_out.typed_data(),
                      dq->typed_data(), dk->typed_data(), dv->typed_data(), dg->typed_data(),
                      d_beta->typed_data());
  return ffi::Error::Success();
}

auto by_delta_rule() {
  return with_threads().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const int slicewise_lanes = kLanes;
extern "C" const int slicewise_packing[] = {kLeft, kRight, kStep};
extern "C" const char slicewise_source[] = SOURCE;  // by which a stale library is known

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_pack, Pack,
    with_threads().Arg<ffi::AnyBuffer>().Arg<S32>().Ret<U32>().Attr<bool>("by_rows"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_multiply, Multiply,
                              with_threads().RemainingArgs().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_grouped_forward, GroupedForward,
                              with_threads().Arg<S32>().Arg<F32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_grouped_to_input, GroupedToInput,
                              with_threads().Arg<S32>().RemainingArgs().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_grouped_to_weights, GroupedToWeights,
                              with_threads().Arg<S32>().Arg<F32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_linear, MultiplyStacks,
    with_threads().Arg<F32>().Arg<S32>().Arg<S32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_table, MultiplyTable,
    with_threads().Arg<F32>().Arg<ffi::AnyBuffer>().Arg<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_coded_table, MultiplyCodedTable,
                              with_threads().Arg<F32>().Arg<ffi::Buffer<ffi::S8>>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_attend_paged, AttendPaged,
                              with_threads()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .RemainingArgs()
                                  .Attr<float>("cap")
                                  .Ret<F32>()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_summarize, Summarize,
                              with_threads().Arg<F32>().Arg<F32>().Ret<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_keep_best, KeepBest,
    with_threads().Arg<F32>().Arg<F32>().Arg<S32>().Arg<F32>().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_attend, Attend, attending().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_attend_backward, AttendBackward,
    attending().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_softmax, Softmax,
                              with_threads()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Attr<float>("cap")
                                  .Attr<float>("z_loss")
                                  .Ret<F32>()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_norm, Norm,
    with_threads().Arg<F32>().Arg<F32>().Arg<S32>().Attr<float>("eps").Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_norm_backward, NormBackward,
    with_threads().Arg<F32>().Arg<F32>().Arg<F32>().Attr<float>("eps").Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_rotate, Rotate,
                              with_threads().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_convolve, Convolve, convolving().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_convolve_backward, ConvolveBackward,
                              convolving().Arg<F32>().Ret<F32>().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(slicewise_delta_rule, Delta, by_delta_rule().Ret<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    slicewise_delta_rule_backward, DeltaBackward,
    by_delta_rule().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>().Ret<F32>().Ret<F32>().Ret<F32>());

#pragma GCC visibility pop
