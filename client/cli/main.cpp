#include <allsum/allsum.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include "client/cli/command.hpp"
#include "common/config/cluster_spec.hpp"

namespace allsum::cli {
namespace {

void declare(CLI::App& app, const Command& command) {
  CLI::App* parser = app.add_subcommand(command.name, command.summary);
  parser->footer(command.footer);
  if (command.takes_program) parser->prefix_command();
  for (const Flag& flag : command.flags) {
    std::string name = flag.names;
    std::ranges::replace(name, ',', '/');
    if (flag.value_name.empty()) {
      parser->add_flag_callback(flag.names, [&flag, name] { flag.take(name, ""); }, flag.help);
      continue;
    }
    const auto take = [&flag, name](const CLI::results_t& texts) {
      flag.take(name, texts.back());
      return true;
    };
    parser->add_option(flag.names, CLI::callback_t(take), flag.help)->type_name(flag.value_name)->take_last();
  }
}

// The program starts after "--", or at the first word that is not one of our flags.
std::vector<std::string> program_from(std::vector<std::string> unparsed, std::span<char*> from_dashes) {
  if (!unparsed.empty())
    require(!unparsed[0].starts_with('-'), "unknown argument ", quote(unparsed[0]), "; see --help");
  if (unparsed.empty() && !from_dashes.empty()) from_dashes = from_dashes.subspan(1);
  unparsed.insert(unparsed.end(), from_dashes.begin(), from_dashes.end());
  return unparsed;
}

int dispatch(std::span<char*> words) {
  const std::vector<Command> commands = {bench_command(), plan_command(), run_command(), status_command()};

  CLI::App app("Collectives through a pool of CPU reducers.", "allsum");
  app.set_version_flag("--version", cat("allsum ", allsum_version()));
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);
  for (const Command& command : commands) declare(app, command);

  const std::string_view first = words.size() > 1 ? words[1] : "";
  if (first == "run" && config::cluster_is_described()) say_in_json();
  const auto command = std::ranges::find(commands, first, &Command::name);
  const bool takes_program = command != commands.end() && command->takes_program;
  // CLI11's versions differ in how they treat "--", so it is given only the words before a program's.
  const auto dashes = takes_program ? std::ranges::find(words, std::string_view("--")) : words.end();
  try {
    app.parse(static_cast<int>(dashes - words.begin()), words.data());
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ExtrasError&) {
    // CLI11's own message lists them backwards.
    throw std::invalid_argument(cat("unknown argument ", quote(app.remaining(true).at(0)), "; see --help"));
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(error.what());
  }
  if (command == commands.end()) {
    std::cerr << app.help();
    return kBadUsage;
  }
  return command->run(program_from(app.get_subcommand(command->name)->remaining(), {dashes, words.end()}));
}

}  // namespace
}  // namespace allsum::cli

int main(int argc, char** argv) {
  try {
    return allsum::cli::dispatch({argv, argv + argc});
  } catch (const std::exception& error) {
    allsum::cli::say(error.what(), allsum::cli::Severity::kError);
    return allsum::cli::exit_status_of(error);
  }
}
