# A decoder that transformers' config.json describes.
like: [decoder]
config:
  num_hidden_layers: layers
  hidden_size: size
  num_attention_heads: size
  intermediate_size: size
  vocab_size: size
  num_key_value_heads: [size or null, null]
  head_dim: [size or null, null]
  attention_bias: [flag, false]
  mlp_bias: [flag, false]
  tie_word_embeddings: [flag, false]
  architectures: [texts, null]
sizes:
  layers: num_hidden_layers
  dim: hidden_size
  heads: num_attention_heads
  kv_heads: num_key_value_heads or heads
  head_dim: head_dim or dim // heads
  ffn: intermediate_size
  vocab: vocab_size
  embedding_rows: vocab_size
  tied: tie_word_embeddings
