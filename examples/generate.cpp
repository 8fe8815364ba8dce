// Prints the ids that a model generates after a prompt of ids, as they come.
#include <tare/engine.h>

#include <exception>
#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  tare::Request request;
  for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));
  request.max_tokens = 32;
  request.sampling.temperature = 0;

  tare::Engine engine(argv[1]);
  for (const std::string& note : engine.info().notes) std::cerr << note << '\n';

  tare::Generation generation = engine.submit(request);
  tare::Output news;
  while (news.finish_reason == tare::FinishReason::kNone) {
    news = generation.next();
    for (const tare::Token token : news.tokens) std::cout << token << ' ' << std::flush;
  }
  std::cout << '\n';
  if (news.finish_reason == tare::FinishReason::kFailed) throw tare::Error(news.error);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
