# What the judge never sees, besides the names and labels of the run itself.
# Families and makers, in any case.
names: [alibaba, anthropic, chatgpt, claude, cohere, deepmind, deepseek, gemini, gemma, glm, google, gpt, grok,
  haiku, hugging face, huggingface, huggingfacetb, kimi, llama, maverick, microsoft, ministral, mistral, mistralai,
  mixtral, nemotron, nvidia, olmo, openai, opus, phi, qwen, quorvane, smollm, sonnet, tongyi, xai]
# Those that are also common words, and so count only as written here.
capitalised: [Meta, Scout, Falcon, Granite]
# What can follow a name as part of it, though it names nothing alone.
suffixes: ["2", "2.5", "3", "3.1", "3.5", "4", ai, base, chat, cloud, flash, fp8, hf, instruct, large, medium, mini,
  pro, small, turbo]
# The words for another player that hint at a condition, and the plain ones, so that all conditions read alike.
players: [agent, ai, artificial intelligence, assistant, bot, chatbot, clone, copy, copies, counterpart, human,
  human being, instance, language model, llm, machine, model, opponent, partner, people, person, twin]
