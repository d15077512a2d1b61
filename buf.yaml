version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  except:
    # The services are Inference, Admin, Worker and Pages.
    - SERVICE_SUFFIX
  ignore_only:
    # Generate and Complete take the same request.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/baton/v1/inference.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/baton/v1/inference.proto]
breaking:
  use: [FILE]
