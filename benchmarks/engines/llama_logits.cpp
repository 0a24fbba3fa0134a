// Feeds pieces of text through llama.cpp a token at a time, and writes raw float32 [pieces, scored, vocab].
// Usage: llama_logits MODEL on|off THREADS OUTPUT PIECES SCORED TOKEN...

#include <llama.h>

#include <cstdlib>
#include <fstream>
#include <string>

int main(int argc, char** argv) {
  constexpr int kFirstToken = 7;
  if (argc <= kFirstToken) return EXIT_FAILURE;
  const int pieces = std::stoi(argv[5]);
  const int scored = std::stoi(argv[6]);
  const int length = (argc - kFirstToken) / pieces;

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return EXIT_FAILURE;
  llama_context_params params = llama_context_default_params();
  params.n_ctx = pieces * length;
  params.n_seq_max = pieces;
  params.n_threads = params.n_threads_batch = std::stoi(argv[3]);
  params.flash_attn_type =
      std::string(argv[2]) == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, params);
  if (!context) return EXIT_FAILURE;

  const std::streamsize row_bytes = sizeof(float) * llama_vocab_n_tokens(llama_model_get_vocab(model));
  const int first_scored = length - 1 - scored;
  std::ofstream output(argv[4], std::ios::binary);
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos position = 0; position < length - 1; ++position) {
    llama_batch_ext_clear(batch);
    for (int piece = 0; piece < pieces; ++piece) {
      llama_batch_ext_add_token(batch, piece, std::stoi(argv[kFirstToken + piece * length + position]));
      llama_batch_ext_set_pos(batch, piece, &position);
      llama_batch_ext_set_output_logits(batch, piece, true);
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) return EXIT_FAILURE;
    if (position < first_scored) continue;
    for (int piece = 0; piece < pieces; ++piece) {
      output.seekp((piece * scored + position - first_scored) * row_bytes);
      output.write(reinterpret_cast<const char*>(llama_get_logits_ith(context, piece)), row_bytes);
    }
  }
  return output.flush() ? EXIT_SUCCESS : EXIT_FAILURE;
}
