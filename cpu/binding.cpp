// The `qnet._engine` module. A plan points into NumPy arrays, which its planner keeps alive.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <memory>

#include "engine.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace qnet;

namespace {

template <typename... Traits>
using Array = nb::ndarray<nb::c_contig, nb::device::cpu, Traits...>;
using Floats = Array<const float>;
using Offsets = Array<const uint32_t>;
using Words = Array<nb::ro>;

// An `__init__` that takes a struct's fields in order.
template <typename Struct, typename... Fields>
constexpr auto from_fields = [](Struct* self, Fields... fields) { new (self) Struct{fields...}; };

// An optional array, which must be the planner's own and not a converted copy.
auto table(const char* name) { return nb::arg(name).noconvert() = nb::none(); }

void bind_layouts(nb::module_& module) {
  nb::enum_<Space>(module, "Space")
      .value("ARENA", Space::kArena)
      .value("FRAMES", Space::kFrames)
      .value("RING", Space::kRing)
      .value("INPUT", Space::kInput)
      .value("OUTPUT", Space::kOutput);
  nb::class_<Place>(module, "Place").def("__init__", from_fields<Place, Space, int64_t>);
  nb::class_<View>(module, "View")
      .def("__init__", from_fields<View, Place, int64_t, int64_t, int64_t>);
  nb::class_<Copy>(module, "Copy").def("__init__", from_fields<Copy, View, View, int, int, int>);
}

void bind_sources(nb::module_& module) {
  nb::enum_<SourceKind>(module, "SourceKind")
      .value("FLOAT_PRODUCT", SourceKind::kFloatProduct)
      .value("BIT_PRODUCT", SourceKind::kBitProduct)
      .value("BIT_PAIR_PRODUCT", SourceKind::kBitPairProduct)
      .value("BYTE_PRODUCT", SourceKind::kByteProduct)
      .value("SHORT_PRODUCT", SourceKind::kShortProduct)
      .value("TENSOR", SourceKind::kTensor)
      .value("TANH", SourceKind::kTanh)
      .value("SIGMOID", SourceKind::kSigmoid)
      .value("MAX_POOL", SourceKind::kMaxPool)
      .value("AVG_POOL", SourceKind::kAvgPool);
  nb::class_<Source>(module, "Source")
      .def(
          "__init__",
          [](Source* self, SourceKind kind, Place input, Offsets starts, Offsets offsets, int run,
             Words weights, int groups, int64_t group_stride, int factor, Words terms,
             Offsets borders) {
            const int depth = offsets.is_valid() ? int(offsets.size()) : 0;
            new (self) Source{kind,         input,  starts.data(),  offsets.data(),
                              depth,        run,    weights.data(), groups,
                              group_stride, factor, terms.data(),   borders.data()};
          },
          "kind"_a, "input"_a, table("starts"), table("offsets"), "run"_a = 0, table("weights"),
          "groups"_a = 1, "group_stride"_a = 0, "factor"_a = 1, table("terms"), table("borders"));
}

void bind_passes(nb::module_& module) {
  nb::enum_<StepKind>(module, "StepKind")
      .value("AFFINE", StepKind::kAffine)
      .value("PRELU", StepKind::kPRelu)
      .value("CLIP", StepKind::kClip)
      .value("COMPARE", StepKind::kCompare)
      .value("ROUND", StepKind::kRound)
      .value("ADD", StepKind::kAdd)
      .value("MULTIPLY", StepKind::kMultiply)
      .value("STORE", StepKind::kStore)
      .value("STORE_BITS", StepKind::kStoreBits)
      .value("STORE_BIT_PAIRS", StepKind::kStoreBitPairs)
      .value("STORE_BYTES", StepKind::kStoreBytes)
      .value("STORE_SHORTS", StepKind::kStoreShorts);
  nb::class_<Step>(module, "Step")
      .def(
          "__init__",
          [](Step* self, StepKind kind, Floats values, Place tensor, Offsets pixels) {
            new (self) Step{kind, values.data(), tensor, pixels.data()};
          },
          "kind"_a, table("values"), "tensor"_a = Place{}, table("pixels"));
  nb::class_<Stage>(module, "Stage")
      .def("__init__", from_fields<Stage, Source, std::vector<Step>, int, int, int>);
  nb::class_<Feeder>(module, "Feeder")
      .def(
          "__init__",
          [](Feeder* self, Stage stage, Offsets rows) { new (self) Feeder{stage, rows.data()}; },
          "stage"_a, table("rows"));
  nb::class_<Pass>(module, "Pass")
      .def("__init__", from_fields<Pass, Stage, std::optional<Feeder>>, "stage"_a,
           "feeder"_a = nb::none());
  nb::class_<Operation>(module, "Operation")
      .def(
          "__init__",
          [](Operation* self, std::variant<Copy, Pass> work, Offsets tasks, Offsets firsts) {
            new (self) Operation{work, reinterpret_cast<const Task*>(tasks.data()), firsts.data()};
          },
          "work"_a, table("tasks"), table("firsts"));
}

void bind_kernels(nb::module_& module) {
  nb::class_<Multiplier>(module, "Multiplier")
      .def_prop_ro("panel", [](const Multiplier& multiplier) { return multiplier.tiling.filters; })
      .def_ro("capacity", &Multiplier::capacity);
  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_ro("lanes", &Kernels::lanes)
      .def_ro("bits_per_word", &Kernels::bits_per_word)
      .def_ro("signed_bytes", &Kernels::signed_bytes)
      .def("multiplier", [](const Kernels& kernels, SourceKind product) {
        return kernels.multipliers[int(product)];
      });
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
}

int64_t count_samples(const Engine& engine, const Floats& input, const Array<float>& output) {
  const int64_t samples = input.size() / engine.floats(Space::kInput);
  if (int64_t(output.size()) != samples * engine.floats(Space::kOutput)) {
    throw nb::value_error("the output does not have the input's batch size");
  }
  return samples;
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const Kernels&, std::vector<Operation>, Engine::Sizes, int>())
      .def(
          "run",
          [](Engine& engine, Floats input, Array<float> output) {
            const int64_t samples = count_samples(engine, input, output);
            const nb::gil_scoped_release unlocked;
            engine.run(input.data(), output.data(), samples);
          },
          "input"_a.noconvert(), "output"_a.noconvert())
      .def(
          "profile",
          [](Engine& engine, Floats input, Array<float> output) {
            if (count_samples(engine, input, output) != 1) {
              throw nb::value_error("a profile is of one sample");
            }
            const nb::gil_scoped_release unlocked;
            return engine.profile(input.data(), output.data());
          },
          "input"_a.noconvert(), "output"_a.noconvert());
}

// A flag for the CUDA driver to set from a thread of its own, where no Python may run. That can be
// after the interpreter has ended, so a pending callback holds a share of the flag.
void bind_host_flag(nb::module_& module) {
  using Shared = std::shared_ptr<std::atomic<bool>>;
  struct HostFlag {
    Shared value = std::make_shared<std::atomic<bool>>(false);
  };
  const auto callback = [](const HostFlag& flag) {
    void (*set)(void*) = [](void* share) {
      (*std::unique_ptr<Shared>(static_cast<Shared*>(share)))->store(true);
    };
    return nb::make_tuple(uintptr_t(new Shared(flag.value)), uintptr_t(set));
  };
  nb::class_<HostFlag>(module, "HostFlag")
      .def(nb::init<>())
      .def_prop_ro("is_set", [](const HostFlag& flag) { return flag.value->load(); })
      .def("callback", callback, "The addresses of an argument and of a C function to call once.");
}

}  // namespace

NB_MODULE(_engine, module) {
  nb::set_leak_warnings(false);  // A model that a daemon thread holds at exit is no leak.
  module.attr("PLAN_VERSION") = kPlanVersion;
  module.attr("LINE") = kLine;
  module.attr("SPAN") = nb::make_tuple(kSpanPixels, kSpanChannels);
  module.attr("UNLIMITED") = kUnlimited;
  bind_layouts(module);
  bind_sources(module);
  bind_passes(module);
  bind_kernels(module);
  bind_engine(module);
  bind_host_flag(module);
}
