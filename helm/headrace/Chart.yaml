apiVersion: v2
name: headrace
description: An LLM server with the OpenAI API, on NVIDIA Triton Inference Server
type: application
version: 0.1.0
appVersion: "0.1.0"
