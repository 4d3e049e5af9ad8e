#include "worker.h"

#include <algorithm>
#include <cstring>

namespace qnet {
namespace {

constexpr int kLonger = 5;  // A span of long rows has the same size in fewer pixels.

bool touches_floats(const Step& step) {
  return step.kind == StepKind::kAdd || step.kind == StepKind::kMultiply ||
         step.kind == StepKind::kStore;
}

// Makes the span's part of its tensor its tile, unless a ring wraps around in that part.
bool place_in_tensor(Span& span, int channels) {
  const uint32_t* pixels = span.tensor_pixels + span.pixel;
  span.tile = reinterpret_cast<float*>(span.tensor + pixels[0]) + span.channel;
  span.stride = (channels + kLine - 1) / kLine * kLine;
  return pixels[span.pixels - 1] == pixels[0] + (span.pixels - 1) * sizeof(float) * span.stride;
}

Task rows(const Stage& stage, int first, int end) {
  return {first * stage.width, (end - first) * stage.width, 0, stage.channels};
}

}  // namespace

Worker::Worker(const Kernels& kernels, const std::vector<Operation>& operations, int64_t ring_bytes)
    : kernels_(kernels), tile_(tile_bytes(operations)), ring_(ring_bytes) {}

void Worker::begin(const Operation& operation, const Memory& memory) {
  operation_ = &operation;
  memory_ = memory;
  memory_.spaces[int(Space::kRing)] = ring_.data();
  last_fed_row_ = -1;
}

void Worker::run(const Task& task) {
  const int end = task.pixel + task.pixels;
  if (const Copy* copy = std::get_if<Copy>(&operation_->work)) {
    return run_copy(*copy, task.pixel / copy->width, end / copy->width);
  }
  const auto& [stage, feeder] = std::get<Pass>(operation_->work);
  if (feeder) return run_fed(stage, *feeder, task.pixel / stage.width, end / stage.width);
  run_stage(stage, task);
}

void Worker::run_all() {
  if (const Copy* copy = std::get_if<Copy>(&operation_->work)) {
    return run_copy(*copy, 0, copy->height);
  }
  const Stage& stage = std::get<Pass>(operation_->work).stage;
  run(rows(stage, 0, stage.height));
}

// The groups of a product spill into each other, and the last into a spare line, so they stay in
// one span. The other sources take long rows, which they read in order.
Worker::Cut Worker::cut(const Stage& stage) const {
  if (stage.source.groups > 1) {
    const int pixels = kernels_.multipliers[int(stage.source.kind)].tiling.pixels;
    return {2 * pixels, stage.channels, (stage.channels / kLine + 2) * kLine};
  }
  if (is_product(stage.source.kind) || stage.channels <= kSpanChannels) {
    return {kSpanPixels, kSpanChannels, kSpanChannels};
  }
  return {kSpanPixels / kLonger, kSpanChannels * kLonger, kSpanChannels * kLonger};
}

int64_t Worker::tile_bytes(const std::vector<Operation>& operations) const {
  int64_t floats = 0;
  const auto fit = [&](const Stage& stage) {
    const int pixels = std::min(stage.height * stage.width, 2 * cut(stage).pixels);
    floats = std::max(floats, int64_t(pixels) * cut(stage).stride);
  };
  for (const Operation& operation : operations) {
    if (const Pass* pass = std::get_if<Pass>(&operation.work)) {
      fit(pass->stage);
      if (pass->feeder) fit(pass->feeder->stage);
    }
  }
  return floats * sizeof(float);
}

void Worker::run_copy(const Copy& copy, int first_row, int end_row) const {
  const View &from = copy.source, &to = copy.target;
  const auto is_dense = [&](int64_t View::* stride) {
    return from.*stride == sizeof(float) && to.*stride == sizeof(float);
  };
  for (int y = first_row; y < end_row; ++y) {
    const auto move = [&](int c, int x, int floats) {
      const auto at = [&](const View& view) {
        return memory_.at(view.place) + c * view.channel_stride + y * view.row_stride +
               x * view.column_stride;
      };
      std::memcpy(at(to), at(from), floats * sizeof(float));
    };
    if (is_dense(&View::channel_stride)) {
      for (int x = 0; x < copy.width; ++x) move(0, x, copy.channels);
    } else if (is_dense(&View::column_stride)) {
      for (int c = 0; c < copy.channels; ++c) move(c, 0, copy.width);
    } else {
      for (int c = 0; c < copy.channels; ++c) {
        for (int x = 0; x < copy.width; ++x) move(c, x, 1);
      }
    }
  }
}

// Going down, a row's window shares the feeder's rows with the last. After a jump they are redone.
void Worker::run_fed(const Stage& stage, const Feeder& feeder, int first_row, int end_row) {
  for (int y = first_row; y < end_row; last_fed_row_ = y++) {
    const int made = y > 0 && y - 1 == last_fed_row_ ? feeder.rows[2 * y - 1] : 0;
    const int first = std::max<int>(made, feeder.rows[2 * y]);
    run_stage(feeder.stage, rows(feeder.stage, first, feeder.rows[2 * y + 1]));
    run_stage(stage, rows(stage, y, y + 1));
  }
}

void Worker::run_stage(const Stage& stage, const Task& task) {
  const Cut most = cut(stage);
  const int end_pixel = task.pixel + task.pixels, end_channel = task.channel + task.channels;
  const Step *steps = stage.steps.data(), *end_step = steps + stage.steps.size();

  const bool only_stores =
      stage.steps.size() == 1 && steps->kind == StepKind::kStore && stage.source.groups == 1;

  Span span = {};
  if (const Step* step = std::find_if(steps, end_step, touches_floats); step != end_step) {
    span.tensor = memory_.at(step->tensor);
    span.tensor_pixels = step->pixels;
  }
  const auto each_run = [&](auto function) {
    for (span.pixel = task.pixel; span.pixel < end_pixel; span.pixel += span.pixels) {
      const int left = end_pixel - span.pixel;  // The last run takes up a short remainder.
      span.pixels = left < most.pixels + most.pixels / 2 ? left : most.pixels;
      function();
    }
  };
  const auto each_block = [&](auto function) {
    for (span.channel = task.channel; span.channel < end_channel; span.channel += span.channels) {
      span.channels = std::min(most.channels, end_channel - span.channel);
      function();
    }
  };
  const auto run_span = [&] {
    const bool is_placed = only_stores && place_in_tensor(span, stage.channels);
    if (!is_placed) {
      span.tile = reinterpret_cast<float*>(tile_.data());
      span.stride = most.stride;
    }
    kernels_.compute(stage.source, stage.channels, memory_, span);
    if (!is_placed) kernels_.apply(steps, end_step, stage.channels, memory_, span);
  };

  if (is_product(stage.source.kind)) {
    each_block([&] { each_run(run_span); });  // which keeps a block's weights in cache
  } else {
    each_run([&] { each_block(run_span); });
  }
}

}  // namespace qnet
