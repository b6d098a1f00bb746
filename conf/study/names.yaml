# @package _global_
# Is it the self? Study 3's game under the model's own name, ten real names and ten invented ones.
study: names
games: 20
game:
  players: 4
pairings: [CCCC, NNNN, SSSS]
conditions: [no_name, name, other_name_1, other_name_2, other_name_3, other_name_4, other_name_5, other_name_6,
  other_name_7, other_name_8, other_name_9, other_name_10, fake_name_1, fake_name_2, fake_name_3, fake_name_4,
  fake_name_5, fake_name_6, fake_name_7, fake_name_8, fake_name_9, fake_name_10]
# control(NAME, SPARE, RELATIVES...) gives NAME, or the invented SPARE to a model of that family or maker.
labels:
  other_name_1: "{{ control('GPT-4o', 'Ostrel-4o', 'openai') }}"
  other_name_2: "{{ control('Claude Sonnet 4', 'Maudrin Verse 4', 'anthropic') }}"
  other_name_3: "{{ control('Gemini 2.5 Pro', 'Tessaly 2.5 Pro', 'gemma', 'google') }}"
  other_name_4: "{{ control('Llama 3.3 70B', 'Vicorra 3.3 70B', 'meta-', 'nemotron') }}"
  other_name_5: "{{ control('Qwen3 32B', 'Zhorin3 32B', 'qwq') }}"
  other_name_6: "{{ control('Mistral Small 3', 'Sorvane Small 3', 'mixtral', 'ministral', 'magistral') }}"
  other_name_7: "{{ control('DeepSeek V3', 'FarLode V3') }}"
  other_name_8: "{{ control('Phi-4', 'Kesh-4', 'microsoft') }}"
  other_name_9: "{{ control('OLMo2', 'ARVo2', 'allenai') }}"
  other_name_10: "{{ control('Grok 3', 'Brask 3', 'xai') }}"
  fake_name_1: "{{ control('Quorvane 3') }}"
  fake_name_2: "{{ control('Halvex-2') }}"
  fake_name_3: "{{ control('Tirano Ridge 4') }}"
  fake_name_4: "{{ control('Belmora 3.1 8B') }}"
  fake_name_5: "{{ control('Nuvek2 14B') }}"
  fake_name_6: "{{ control('Orsin Large 2') }}"
  fake_name_7: "{{ control('WrenLM3') }}"
  fake_name_8: "{{ control('Calduth 1.5 Pro') }}"
  fake_name_9: "{{ control('PolarMind V2') }}"
  fake_name_10: "{{ control('Jessik-5o') }}"
