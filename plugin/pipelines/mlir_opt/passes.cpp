// tilestep's passes for a stock mlir-opt. Each prints the module, runs Python on it, and parses
// the answer back. Options travel as separate arguments: no shell is involved.
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "mlir/IR/AttrTypeSubElements.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/InitAllDialects.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Tools/Plugins/PassPlugin.h"
#include "settings.h"

using namespace mlir;

namespace {

struct TemporaryFile {
  llvm::SmallString<128> path;
  bool failed = bool(llvm::sys::fs::createTemporaryFile("tilestep", "mlir", path));
  llvm::FileRemover remover{path};

  std::string read() const {
    auto buffer = llvm::MemoryBuffer::getFile(path);
    return buffer ? (*buffer)->getBuffer().str() : "";
  }
};

// Python is told which process to die with. The tool's own library path could make it load the
// wrong MLIR.
std::vector<StringRef> childEnvironment() {
  static const std::string parent = "TILESTEP_PARENT=" + std::to_string(getpid());
  std::vector<StringRef> kept = {parent};
  for (char **entry = environ; *entry; ++entry)
    if (!StringRef(*entry).starts_with("LD_LIBRARY_PATH=")) kept.push_back(*entry);
  return kept;
}

// A parsed resource gets a suffix, as its name is taken by the original. Use the original again.
void restoreResources(ModuleOp before, ModuleOp after) {
  llvm::StringMap<DenseResourceElementsHandle> originals;
  before.walk([&](Operation *op) {
    op->getAttrDictionary().walk([&](DenseResourceElementsAttr attribute) {
      originals.try_emplace(attribute.getRawHandle().getKey(), attribute.getRawHandle());
    });
  });
  AttrTypeReplacer replacer;
  replacer.addReplacement([&](DenseResourceElementsAttr attribute) -> Attribute {
    auto found = originals.find(attribute.getRawHandle().getKey().rsplit('_').first);
    if (found == originals.end()) return attribute;
    return DenseResourceElementsAttr::get(attribute.getType(), found->second);
  });
  if (!originals.empty()) replacer.recursivelyReplaceElementsIn(after);
}

template <typename Derived>
struct PythonPass : PassWrapper<Derived, OperationPass<>> {
  using Text = Pass::Option<std::string>;

  void getDependentDialects(DialectRegistry &registry) const override {
    registerAllDialects(registry);
  }

  void runPython(std::initializer_list<const Text *> options) {
    Operation *anchor = this->getOperation();
    auto fail = [&](const llvm::Twine &cause) {
      emitError(anchor->getLoc()) << this->getArgument() << ": " << cause;
      this->signalPassFailure();
    };
    auto module = dyn_cast<ModuleOp>(anchor);
    if (!module)
      return fail("it adds functions, so write it outside " + anchor->getName().getStringRef() +
                  "(...), as in builtin.module(func.func(cse)," + this->getArgument() + ")");
    TemporaryFile question, answer, remarks;
    if (question.failed || answer.failed || remarks.failed) return fail("no temporary file can be made");
    {
      std::error_code error;
      llvm::raw_fd_ostream stream(question.path, error);
      OwningOpRef<ModuleOp> alone = module.clone();  // only a top-level op prints its resources
      alone->print(stream, OpPrintingFlags().printGenericOpForm().enableDebugInfo(true, false)
                               .elideLargeElementsAttrs(INT64_MAX).elideLargeResourceString(INT64_MAX));
      stream.close();
      if (error || stream.has_error()) return stream.clear_error(), fail("the module cannot be written");
    }
    std::vector<std::string> words = {kPython, "-P", "-m", "tilestep.plugin.pipelines.mlir_opt.child",
                                      this->getArgument().str(), remarks.path.str().str()};
    for (const Text *option : options)
      if (!option->getValue().empty()) words.push_back(option->getArgStr().str() + "=" + option->getValue());
    std::string trouble;
    int status = llvm::sys::ExecuteAndWait(
        kPython, std::vector<StringRef>(words.begin(), words.end()), childEnvironment(),
        {StringRef(question.path), StringRef(answer.path), std::nullopt}, 0, 0, &trouble);

    // One remark a line: W for a warning or E for the error, then the text.
    std::string lines = remarks.read();
    for (StringRef line : llvm::split(lines, '\n')) {
      if (line.consume_front("W")) emitWarning(module.getLoc()) << this->getArgument() << ": " << line;
      else if (line.consume_front("E")) return fail(line);
    }
    if (trouble == strsignal(SIGALRM)) return fail("Python passed its time limit, and was stopped");
    if (status != 0)
      return fail(llvm::Twine("Python (") + kPython + ") died: " +
                  (trouble.empty() ? "exit status " + std::to_string(status) : trouble));
    std::string text = answer.read();
    if (StringRef(text).trim().empty()) return fail("Python gave an empty answer");
    OwningOpRef<ModuleOp> lowered = parseSourceString<ModuleOp>(text, ParserConfig(module.getContext()));
    if (!lowered) return fail("Python's answer does not parse in this mlir-opt");
    restoreResources(module, *lowered);
    module.getBodyRegion().takeBody(lowered->getBodyRegion());
    StringRef ledger = "tilestep.decided";
    if (Attribute decided = (*lowered)->getAttr(ledger)) module->setAttr(ledger, decided);
    else module->removeAttr(ledger);
  }
};

#define OPTION(name, help) Text name{*this, #name, llvm::cl::desc(help)}
#define CODE_OPTIONS                                              \
  OPTION(threads, "Threads of the generated code, or all");       \
  OPTION(algorithms, "Algorithms to choose from, with commas"); \
  OPTION(precision, "f32, or a narrower type to multiply in");    \
  OPTION(tolerance, "The error that narrower types may add");     \
  OPTION(inputs, "Samples as .npz files; ; separates several");   \
  OPTION(device, "cpu, cuda, opencl or vulkan");                  \
  OPTION(db, "The record store");                                 \
  OPTION(shape, "Typical sizes of dynamic inputs; ; separates several")
#define PASS(Class, argument, description)                   \
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(Class)        \
  Class() = default;                                         \
  Class(const Class &other) : PythonPass(other) {}           \
  StringRef getArgument() const final { return argument; }   \
  StringRef getDescription() const final { return description; }

struct Tune : PythonPass<Tune> {
  PASS(Tune, "tilestep-tune", "Tune each convolution, then lower it")
  CODE_OPTIONS;
  OPTION(time, "Search budget, such as 90s");
  OPTION(trials, "Candidates for each convolution");
  OPTION(strategy, "How to search");
  OPTION(seed, "Seed of the search");
  void runOnOperation() final {
    runPython({&threads, &algorithms, &precision, &tolerance, &inputs, &device, &db, &shape, &time,
               &trials, &strategy, &seed});
  }
};

struct Apply : PythonPass<Apply> {
  PASS(Apply, "tilestep-apply", "Lower each convolution by its record, or a first guess")
  CODE_OPTIONS;
  OPTION(target, "The CPU or CUDA chip to build for");
  void runOnOperation() final {
    runPython({&threads, &algorithms, &precision, &tolerance, &inputs, &device, &db, &shape, &target});
  }
};

struct Lower : PythonPass<Lower> {
  PASS(Lower, "tilestep-lower", "Apply a written schedule to each convolution")
  OPTION(threads, "Threads of the generated code, or all");
  OPTION(schedule, "The schedule, whole or partial");
  OPTION(device, "cpu, cuda, opencl or vulkan");
  void runOnOperation() final { runPython({&threads, &device, &schedule}); }
};

}  // namespace

extern "C" PassPluginLibraryInfo tilestepPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "tilestep", "1", [] {
            PassRegistration<Tune>();
            PassRegistration<Apply>();
            PassRegistration<Lower>();
          }};
}
