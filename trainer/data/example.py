"""The message class of tf.train.Example, declared here so that it needs no TensorFlow and no generated code."""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

# TensorFlow's wire format, with the map spelled as the list of entries that it is on the wire.
# protobuf's implementations order a map differently, and a shard is named by its bytes.
_SCHEMA = """
name: "shardline/example.proto" package: "shardline"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type {
  name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT options { packed: true } }
}
message_type {
  name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 options { packed: true } }
}
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".shardline.BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".shardline.FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".shardline.Int64List" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".shardline.Feature" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".shardline.Entry" }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".shardline.Features" }
}
"""

_file = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
Example: Any = message_factory.GetMessages([_file])["shardline.Example"]
